"""Locks a cell in two steps: each axis's version is chosen, then all are pinned and resolved together.

So a requirement can never quietly lower an axis. It conflicts with it.
"""

import dataclasses
from collections.abc import Mapping

from dlc_matrix.catalog.bases import GLIBC, default_os
from dlc_matrix.catalog.frameworks import CPU, release_of
from dlc_matrix.catalog.specs import axes_of
from dlc_matrix.errors import BuildProblem, CellProblem, HostProblem
from dlc_matrix.host.engine import processor
from dlc_matrix.host.network import without_logins
from dlc_matrix.locking import builds
from dlc_matrix.locking.answers import Answers
from dlc_matrix.locking.conda import newest_python
from dlc_matrix.locking.conflicts import problem_of
from dlc_matrix.locking.lockfile import Resolution
from dlc_matrix.locking.model import Conflict, Inputs, LockedCell, Target
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.deviation import Deviation
from dlc_matrix.matrix.versions import fits
from dlc_matrix.matrix.versions import wanted as typed

# In every cell. pip and setuptools are there because training code assumes them, as it may in a DLC.
TOOLS = ("pip", "pytest", "pytest-xdist", "setuptools")


class Locker:
    def __init__(self, answers: Answers, platform: str | None = None) -> None:
        self._answers = answers
        self._platform = platform or processor()

    def lock(self, cell: Cell) -> LockedCell:
        if cell.problem:
            raise cell.problem
        if cell.image:  # what it holds is known only once it is pulled
            return LockedCell(cell, Target(cell.settings.platform or self._platform, "", ""), "", CPU, pins=())
        chosen = {name: self.choose(cell, name) for name in cell.packages}
        _check_against_spec(cell, chosen)
        framework = chosen.get(cell.framework or "")
        os = _os(cell, framework)
        target = self._target(cell, os)
        tools = [name for name in TOOLS if name not in cell.axes]
        caps = ["numpy<2"] if cell.spec and cell.spec.needs_numpy_1 and "numpy" not in cell.axes else []
        requires = (*(f"{name}=={version}" for name, version in chosen.items()), *tools, *caps)
        inputs = Inputs(target, requires, tuple(cell.absent), builds.own_index(cell, framework, target.platform))

        def accept(resolution: Resolution) -> bool:
            if isinstance(resolution.answer, Conflict) or not resolution.fallback or cell.settings.substitutes:
                return True
            return builds.cuda_of(cell, resolution.answer, target.platform) == cell.cuda

        resolution = self._answers.resolution(inputs, cell, accept=accept)
        if isinstance(resolution.answer, Conflict):
            raise problem_of(resolution.answer, cell, target)
        cuda = builds.cuda_of(cell, resolution.answer, target.platform)
        deviations = () if cell.cuda in (None, cuda) else (Deviation("cuda", str(cell.cuda), cuda),)
        if deviations and not cell.settings.substitutes:
            raise self._wrong_build(cell, inputs, cuda)
        return LockedCell(cell, target, os, cuda, resolution.answer, deviations)

    def choose(self, cell: Cell, name: str) -> str:
        """The newest release that fits the cell's value for this package, and its Python and framework."""
        wanted = cell.packages[name]
        if wanted.exact:
            return wanted.exact
        if name == cell.framework:
            target = self._target(cell, _os(cell, wanted.minor))
            inputs = Inputs(
                target,
                (name + wanted.specifier,),
                index=builds.own_index(cell, wanted.minor, target.platform),
            )
            context = f"CUDA {cell.cuda}, " if cell.cuda not in (None, CPU) else ""
        else:
            framework = self.choose(cell, cell.framework) if cell.framework else None
            pinned = (f"{cell.framework}=={framework}",) if framework else ()
            inputs = Inputs(self._target(cell, _os(cell, framework)), (_within_framework(cell, name), *pinned))
            context = f"{cell.framework} {framework}, " if framework else ""
        held = wanted.specifier != typed(wanted.text).specifier  # by a DLC's pin
        question = f"{name} {wanted.specifier if held else wanted.text} for {context}{inputs.target}"
        answer = self._answers.choice(question, cell, lambda: self._newest(cell, name, inputs))
        if isinstance(answer, Conflict):
            raise problem_of(answer, cell, inputs.target)
        return answer

    def _newest(self, cell: Cell, name: str, inputs: Inputs) -> str | Conflict:
        answer = None
        if inputs.index:
            try:
                answer = self._answers.resolve(inputs, cell, {})
            except HostProblem:
                inputs = dataclasses.replace(inputs, index=None)
        if answer is None:
            if name == cell.framework and not cell.packages[name].minor:
                # The default index does not say which releases have a build for this CUDA; the tables do.
                specifiers = [cell.packages[name].specifier, *builds.built_for(name, cell.cuda)]
                inputs = dataclasses.replace(inputs, requires=(name + ",".join(filter(None, specifiers)),))
            answer = self._answers.resolve(inputs, cell, {})
        if isinstance(answer, Conflict):
            return answer
        version = next(pin.version for pin in answer if pin.name == name)
        return version.partition("+")[0]

    def _target(self, cell: Cell, os: str) -> Target:
        series = Target(cell.settings.platform or self._platform, GLIBC[os], cell.python)
        python = cell.python
        if python.count(".") == 1:
            answers = self._answers
            python = str(
                answers.choice(
                    str(series),
                    cell,
                    lambda: newest_python(series, answers.network(cell), answers.cancellation),
                )
            )
        return dataclasses.replace(series, python=python, as_of=cell.as_of)

    def _wrong_build(self, cell: Cell, inputs: Inputs, got: str) -> CellProblem:
        release = release_of(cell.framework, cell.packages[str(cell.framework)].minor)
        if release and release.lacks(cell.cuda):
            return BuildProblem(
                "no-such-build",
                f"only AWS's image has {cell.framework} {release.minor} for CUDA {cell.cuda}; run in it with "
                f'image = "…", or set substitutes = true to use the public build for CUDA {got}',
            )
        where = without_logins(self._answers.network(cell).address_of(inputs.index)) if inputs.index else None
        cause = f"{where} does not answer, and the" if where else "the"
        return HostProblem(
            "no-index",
            f'{cause} default index has {cell.framework} for cuda = "{got}", not "{cell.cuda}"; '
            "point indexes.pytorch at a mirror, or set substitutes = true to use that build",
        )


def _check_against_spec(cell: Cell, chosen: Mapping[str, str]) -> None:
    """`verify` would find these too, but only after the build."""
    if not cell.spec or cell.settings.substitutes:
        return
    stated = {name: typed(text).specifier for name, text in axes_of(cell.spec.uri).items() if name in chosen}
    for name, specifier in {**cell.spec.pins, **stated}.items():
        if name in chosen and not fits(chosen[name], specifier):
            raise BuildProblem(
                "off-spec",
                f"{cell.spec.name} has {name}{specifier}, and {cell.places[name]} asks for {chosen[name]}; "
                "remove that, or set substitutes = true to run it as a deviation",
            )


def _os(cell: Cell, framework_version: str | None) -> str:
    release = release_of(cell.framework, framework_version)
    cuda = cell.axes.get("cuda") or (release.default_cuda if release else CPU)
    return cell.axes.get("os") or default_os(None if cuda == CPU else cuda)


def _within_framework(cell: Cell, name: str) -> str:
    """transformers names the torch it needs only in an extra, and dropped TensorFlow in 5.0."""
    specifier = cell.packages[name].specifier
    if name == "transformers" and cell.framework == "torch":
        return f"transformers[torch]{specifier}"
    if name == "transformers" and cell.framework == "tensorflow":
        return f"transformers<5,{specifier}".rstrip(",")
    return name + specifier

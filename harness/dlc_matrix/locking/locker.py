"""Locks a cell in two steps: each axis's version is chosen, then all are pinned and resolved together.

So a requirement can never quietly lower an axis. It conflicts with it.
"""

from collections.abc import Collection, Mapping

from dlc_matrix.catalog.frameworks import CPU, release_of
from dlc_matrix.catalog.specs import axes_of
from dlc_matrix.errors import ALLOW_SUBSTITUTES, BuildProblem, CellProblem, HostProblem
from dlc_matrix.host.engine import processor
from dlc_matrix.host.network import without_logins
from dlc_matrix.locking import builds
from dlc_matrix.locking.answers import Answers
from dlc_matrix.locking.chooser import Chooser
from dlc_matrix.locking.conflicts import problem_of
from dlc_matrix.locking.lockfile import Resolution
from dlc_matrix.locking.model import Conflict, Inputs, LockedCell, Target
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.deviation import Deviation
from dlc_matrix.matrix.systems import os_of
from dlc_matrix.matrix.versions import fits
from dlc_matrix.matrix.versions import wanted as typed
from dlc_matrix.projects.declarations import Declarations
from dlc_matrix.projects.model import Declared

# In every cell. pip and setuptools are there because training code assumes them, as it may in a DLC.
TOOLS = ("pip", "pytest", "pytest-xdist", "setuptools")


class Locker:
    def __init__(self, answers: Answers, declarations: Declarations, platform: str | None = None) -> None:
        self._answers = answers
        self._declarations = declarations
        self._platform = platform or processor()
        self.chooser = Chooser(answers, self._platform)

    def lock(self, cell: Cell, *, floating: Collection[str] = ()) -> LockedCell:
        """The `floating` packages are not chosen first, and so give way to the others."""
        if cell.problem:
            raise cell.problem
        declared = self._declarations.of(cell)
        cell = self._declarations.with_project_indexes(cell)
        if cell.image:  # what it holds is known only once it is pulled
            target = Target(cell.settings.platform or self._platform, "", "")
            return LockedCell(cell, target, "", CPU, (), declared=declared)
        chosen = {name: self.chooser.choose(cell, name) for name in cell.packages if name not in floating}
        _check_against_spec(cell, chosen)
        framework = chosen.get(cell.framework or "")
        target = self.chooser.target(cell, framework)
        _check_python(declared, target)
        inputs = self._inputs(cell, declared, target, builds.own_index(cell, framework, target.platform), floating)

        def accept(resolution: Resolution) -> bool:
            if isinstance(resolution.answer, Conflict) or not resolution.fallback or cell.settings.substitutes:
                return True
            return builds.cuda_of(cell, resolution.answer, target.platform) == cell.cuda

        resolution = self._answers.resolution(inputs, cell, accept=accept)
        if isinstance(resolution.answer, Conflict):
            raise problem_of(resolution.answer, cell, target, declared.origins)
        cuda = builds.cuda_of(cell, resolution.answer, target.platform)
        deviations = () if cell.cuda in (None, cuda) else (Deviation("cuda", str(cell.cuda), cuda),)
        if deviations and not cell.settings.substitutes:
            raise self._wrong_build(cell, inputs, cuda)
        return LockedCell(cell, target, os_of(cell, framework), cuda, resolution.answer, deviations, declared)

    def _inputs(
        self, cell: Cell, declared: Declared, target: Target, index: str | None, floating: Collection[str]
    ) -> Inputs:
        unisolated = tuple(name for name in cell.packages if not cell.options_of(name).isolated)
        tools = [name for name in (*TOOLS, *["wheel"] * bool(unisolated)) if name not in cell.axes]
        caps = ["numpy<2"] if cell.spec and cell.spec.needs_numpy_1 and "numpy" not in cell.axes else []
        pinned = [self.chooser.requirement(cell, name, floating=name in floating) for name in cell.packages]
        needed = {one.requirement.name for one in declared.needs if not one.constraint} - cell.packages.keys()
        dlc_pins = [name + pin for name, pin in cell.spec.pins.items() if name in needed] if cell.spec else []
        # The code under test stands in for any release of itself that another package asks for.
        own = [declared.project.name] if declared.project and declared.project.name not in cell.axes else []
        lowered = cell.axes.get("resolution") == "lowest-direct"
        return Inputs(
            target,
            tuple(dict.fromkeys([*pinned, *tools, *caps, *declared.texts(constraints=False), *dlc_pins])),
            (*cell.absent, *own),
            index,
            declared.texts(constraints=True),
            builds.sources(cell, index, cell.packages),
            unisolated,
            tuple(sorted(declared.with_floor & needed - set(TOOLS))) if lowered else (),
        )

    def _wrong_build(self, cell: Cell, inputs: Inputs, got: str) -> CellProblem:
        release = release_of(cell.framework, cell.packages[str(cell.framework)].minor)
        if release and release.lacks(cell.cuda):
            return BuildProblem(
                "no-such-build",
                f"only AWS's image has {cell.framework} {release.minor} for CUDA {cell.cuda}; run in it with "
                f'image = "…", or {ALLOW_SUBSTITUTES} to use the public build for CUDA {got}',
            )
        where = without_logins(self._answers.network(cell).address_of(inputs.index)) if inputs.index else None
        cause = f"{where} does not answer, and the" if where else "the"
        return HostProblem(
            "no-index",
            f'{cause} default index has {cell.framework} for cuda = "{got}", not "{cell.cuda}"; '
            f"point indexes.pytorch at a mirror, or {ALLOW_SUBSTITUTES} to use that build",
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
                f"remove that, or {ALLOW_SUBSTITUTES} to run it as a deviation",
            )


def _check_python(declared: Declared, target: Target) -> None:
    if declared.project and not fits(target.python, declared.project.python):
        raise BuildProblem(
            "conflict",
            f"{declared.project.origin} needs Python {declared.project.python}, and the cell has {target.python}; "
            "change python, or exclude this cell",
        )

"""Chooses the release that each of a cell's versions comes to."""

import dataclasses

from dlc_matrix.catalog.bases import GLIBC
from dlc_matrix.catalog.frameworks import CPU
from dlc_matrix.errors import BuildProblem, HostProblem
from dlc_matrix.locking import builds
from dlc_matrix.locking.answers import Answers
from dlc_matrix.locking.conda import newest_python
from dlc_matrix.locking.conflicts import problem_of
from dlc_matrix.locking.model import Conflict, Inputs, Target
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.systems import os_of
from dlc_matrix.matrix.versions import wanted as typed


class Chooser:
    def __init__(self, answers: Answers, platform: str) -> None:
        self._answers = answers
        self._platform = platform

    def choose(self, cell: Cell, name: str) -> str:
        """The newest release that fits the cell's value for this package, and its Python and framework."""
        return self._choice(cell, name).partition("@")[0]

    def requirement(self, cell: Cell, name: str, *, floating: bool = False) -> str:
        """The choice, pinned; or if it is `floating`, all that the cell allows."""
        extras = cell.options_of(name).extras
        package = name + (f"[{','.join(extras)}]" if extras else "")
        if floating:
            return package + cell.packages[name].specifier
        version, _, commit = self._choice(cell, name).partition("@")
        git = cell.packages[name].git
        return f"{package} @ {dataclasses.replace(git, revision=commit)}" if git else f"{package}=={version}"

    def pick(self, cell: Cell, name: str) -> list[str]:
        """The values that `pick` stands for. A series keeps its cell's id when a patch comes out."""
        options = cell.options_of(name)

        def ask() -> str | Conflict:
            from dlc_matrix.locking.releases import Listing

            index = None if options.index == "pytorch" else options.index
            found = Listing(name, self._answers.network(cell), index).versions(options.within, as_of=cell.as_of)
            texts = [str(v) if options.pick == "all" else f"{v.major}.{v.minor}" for v in found]
            return " ".join(dict.fromkeys(texts)) or Conflict((name + options.within,), "")

        notes = [f"from {options.index}"] * bool(options.index) + [f"as of {cell.as_of}"] * bool(cell.as_of)
        answer = self._answers.choice(", ".join([f"{options.pick} of {name} {options.within}", *notes]), cell, ask)
        if isinstance(answer, Conflict):
            where = cell.places[name]
            raise BuildProblem("conflict", f"{name} has no release in {options.within} ({where}); check both")
        return [typed(f"=={text}").text if options.pick == "all" else text for text in answer.split()]

    def target(self, cell: Cell, framework_version: str | None) -> Target:
        glibc = GLIBC[os_of(cell, framework_version)]
        series = Target(cell.settings.platform or self._platform, glibc, cell.python)
        python, answers = cell.python, self._answers
        if python.count(".") == 1:
            python = str(
                answers.choice(
                    str(series), cell, lambda: newest_python(series, answers.network(cell), answers.cancellation)
                )
            )
        return dataclasses.replace(series, python=python, as_of=cell.as_of)

    def _choice(self, cell: Cell, name: str) -> str:
        """A version, and for git its commit after an @."""
        wanted, options = cell.packages[name], cell.options_of(name)
        if wanted.exact:
            return wanted.exact
        asked = f"{name} @ {wanted.git}" if wanted.git else _within_framework(cell, name)
        if name == cell.framework:
            target = self.target(cell, wanted.minor)
            inputs = Inputs(target, (asked,), index=builds.own_index(cell, wanted.minor, target.platform))
            context = f"CUDA {cell.cuda}, " if cell.cuda not in (None, CPU) else ""
        else:
            framework = self.choose(cell, cell.framework) if cell.framework else None
            target = self.target(cell, framework)
            pinned = (f"{cell.framework}=={framework}",) if framework and not wanted.git else ()
            # Any build of a release allows the same packages, so the default index will do if it has the release.
            elsewhere = options.index == "pytorch" or (framework and cell.packages[str(cell.framework)].nightly)
            index = builds.own_index(cell, framework, target.platform) if elsewhere else None
            inputs = Inputs(target, (asked, *pinned), index=index)
            context = f"{cell.framework} {framework}, " if pinned else ""
        sources = builds.sources(cell, inputs.index, (name, cell.framework or ""))
        inputs = dataclasses.replace(inputs, sources=sources, lowest=(name,) * wanted.oldest)
        held = wanted.specifier != typed(wanted.text).specifier  # by a DLC's pin or a picked range
        value = (wanted.specifier if held else wanted.text) + (f" from {options.index}" if options.index else "")
        answer = self._answers.choice(
            f"{name} {value} for {context}{target}", cell, lambda: self._ask(cell, name, inputs)
        )
        if isinstance(answer, Conflict):
            raise problem_of(answer, cell, target, {})
        return answer

    def _ask(self, cell: Cell, name: str, inputs: Inputs) -> str | Conflict:
        wanted = cell.packages[name]
        if not cell.options_of(name).isolated and not wanted.git:
            return self._from_listing(cell, name, inputs)
        answer = None
        if inputs.index:
            try:
                answer = self._answers.resolve(inputs, cell, {})
            except HostProblem:
                if not inputs.may_fall_back:
                    raise
                inputs = dataclasses.replace(inputs, index=None)
        if answer is None:
            if name == cell.framework and not (wanted.minor or wanted.nightly or inputs.sources):
                # The default index does not say which releases have a build for this CUDA; the tables do.
                specifiers = [wanted.specifier, *builds.built_for(name, cell.cuda)]
                inputs = dataclasses.replace(inputs, requires=(name + ",".join(filter(None, specifiers)),))
            answer = self._answers.resolve(inputs, cell, {})
        if isinstance(answer, Conflict):
            return answer
        pin = next(pin for pin in answer if pin.name == name)
        return f"{pin.version}@{pin.git.revision}" if pin.git else pin.version.partition("+")[0]

    def _from_listing(self, cell: Cell, name: str, inputs: Inputs) -> str | Conflict:
        """uv would have to build each candidate, which cannot be done outside the cell."""
        from dlc_matrix.locking.releases import Listing

        wanted, target = cell.packages[name], inputs.target
        listing = Listing(name, self._answers.network(cell), dict(inputs.sources).get(name))
        found = listing.versions(wanted.specifier, as_of=target.as_of, python=target.python)
        if not found:
            return Conflict(inputs.requires[:1], "the index has no such release for this Python")
        return str(found[0 if wanted.oldest else -1])


def _within_framework(cell: Cell, name: str) -> str:
    """transformers names the torch it needs only in an extra, and dropped TensorFlow in 5.0."""
    specifier = cell.packages[name].specifier
    if name == "transformers" and cell.framework == "torch":
        return f"transformers[torch]{specifier}"
    if name == "transformers" and cell.framework == "tensorflow":
        return f"transformers<5,{specifier}".rstrip(",")
    return name + specifier

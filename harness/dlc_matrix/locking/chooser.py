"""Chooses the release that each of a cell's versions comes to.

A version that is not exact is chosen in two steps, and the lock stores each answer. The first step considers only
the cell's Python and framework. The second moves that release as little as the project's dependencies and the known
limits require.
"""

import dataclasses
from collections.abc import Callable

from packaging.requirements import Requirement
from packaging.version import Version

from dlc_matrix.catalog.bases import GLIBC
from dlc_matrix.catalog.frameworks import CPU
from dlc_matrix.catalog.limits import limits_for, packages_that_limit
from dlc_matrix.errors import HostError
from dlc_matrix.locking import builds
from dlc_matrix.locking.answers import Answers, NotLocked
from dlc_matrix.locking.bounds import Bounds, find_bounds, ignored_floor, join_specifiers, require_lower_bounds
from dlc_matrix.locking.conda import newest_python
from dlc_matrix.locking.conflicts import problem_of
from dlc_matrix.locking.fitting import Search
from dlc_matrix.locking.inputs import build_inputs
from dlc_matrix.locking.model import Conflict, Inputs, Pins, Target
from dlc_matrix.locking.picks import pick_versions
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.systems import os_of
from dlc_matrix.matrix.versions import OLDEST, fits
from dlc_matrix.matrix.versions import wanted as typed
from dlc_matrix.projects.declarations import Declarations
from dlc_matrix.util.text import digest


@dataclasses.dataclass(frozen=True)
class Choice:
    version: str  # for a package from git, followed by an @ and the commit
    # The release that the matrix alone would have chosen, and the requirements that ruled it out.
    unbounded: str | None = None
    obstacles: tuple[str, ...] = ()


class Chooser:
    def __init__(self, answers: Answers, declarations: Declarations, platform: str) -> None:
        self._answers = answers
        self._declarations = declarations
        self._platform = platform

    def for_cell(self, cell: Cell) -> "CellChooser":
        return CellChooser(
            self._declarations.with_project_indexes(cell), self._answers, self._declarations, self._platform
        )

    def choose(self, cell: Cell, name: str) -> str:
        return self.for_cell(cell).version(name)

    def pick(self, cell: Cell, name: str) -> list[str]:
        declared = self._declarations.of(cell)
        earlier = self._declarations.as_first_released(cell) if self._answers.lock.has_first_rules() else None
        return pick_versions(self._declarations.with_project_indexes(cell), name, declared, self._answers, earlier)


class CellChooser:
    """Chooses the versions of one cell. It is not shared between threads."""

    def __init__(self, cell: Cell, answers: Answers, declarations: Declarations, platform: str) -> None:
        self._cell = cell
        self._answers = answers
        self._declarations = declarations
        self._platform = platform
        self.choices: dict[str, Choice] = {}

    def version(self, name: str) -> str:
        return self._choice(name).version.partition("@")[0]

    def requirement(self, name: str, *, floating: bool = False) -> str:
        """The choice, pinned; or if it is `floating`, all that the cell allows."""
        wanted = self._cell.packages[name]
        if floating:
            return self._with_extras(name) + wanted.specifier
        version, _, commit = self._choice(name).version.partition("@")
        if wanted.git:
            return f"{self._with_extras(name)} @ {dataclasses.replace(wanted.git, revision=commit)}"
        return f"{self._with_extras(name)}=={version}"

    def target(self, framework_version: str | None) -> Target:
        cell, answers = self._cell, self._answers
        series = Target(cell.settings.platform or self._platform, GLIBC[os_of(cell, framework_version)], cell.python)
        python = cell.python
        if python.count(".") == 1:
            python = str(
                answers.choice(
                    str(series),
                    cell,
                    lambda: newest_python(series, answers.network(cell), answers.cancellation),
                    lambda version: version.startswith(f"{cell.python}."),
                )
            )
        return dataclasses.replace(series, python=python, as_of=cell.as_of)

    def _with_extras(self, name: str) -> str:
        extras = self._cell.options_of(name).extras
        return name + (f"[{','.join(extras)}]" if extras else "")

    def _choice(self, name: str) -> Choice:
        if name not in self.choices:
            exact = self._cell.packages[name].exact
            self.choices[name] = Choice(exact) if exact else self._choose(name)
        return self.choices[name]

    def _choose(self, name: str) -> Choice:
        cell, wanted = self._cell, self._cell.packages[name]
        question, alone = self._question(name)

        def first_step() -> str:
            return self._stored(name, question, alone.target, lambda: self._ask(name, alone))

        if wanted.git or wanted.nightly:
            return Choice(first_step())
        declared = self._declarations.of(cell)
        require_lower_bounds(cell, declared)
        earlier = self._chosen_before(name, everything=bool(declared.needs))
        limited = any(limit.limited == name for limit in limits_for({other: self.version(other) for other in earlier}))
        if not (declared.needs or declared.overrides or limited or wanted.text == OLDEST):
            return Choice(first_step())

        bounds = find_bounds(declared, name, alone.target)
        floor = ignored_floor(declared, name, alone.target) if wanted.text == OLDEST else ""
        pinned = {other: self.requirement(other) for other in earlier}
        context = self._with_cell(name, alone, pinned, "")
        beside = digest(context.requires, context.constraints, context.without, context.overrides, floor, length=12)
        second_question = f"{question}, beside dependencies {beside}"
        if self._answers.stored_choice(second_question) is None and self._keeps_earlier_choice(name, question):
            return Choice(first_step())
        if bounds.exact and fits(bounds.exact, wanted.specifier):
            return Choice(bounds.exact, None, tuple(str(one.requirement) for one in bounds.dependencies))
        if bounds.has_url:

            def read_source() -> str | Conflict:
                return _version_in(self._answers.resolve(context, cell), name, with_commit=False)

            return Choice(self._stored(name, second_question, alone.target, read_source))
        # The default index may have another package of the same name, or none.
        first = None if wanted.text == OLDEST or name in dict(declared.sources) else first_step()
        allowed = join_specifiers([wanted.specifier, bounds.specifier, floor])
        bounded = dataclasses.replace(_narrowed(alone, allowed), sources=context.sources)
        return self._second_step(name, second_question, first, bounds, bounded, pinned)

    def _second_step(
        self, name: str, question: str, first: str | None, bounds: Bounds, bounded: Inputs, pinned: dict[str, str]
    ) -> Choice:
        """`first` is the first step's answer, and `bounded` is its question with the project's bounds added."""
        allowed = str(Requirement(bounded.requires[0]).specifier)

        def ask() -> str | Conflict:
            start = first if first and fits(first, allowed) else self._ask(name, bounded)
            if isinstance(start, Conflict):
                return first or start  # locking the cell then names the bound that it conflicts with
            if not self._cell.options_of(name).isolated:
                return start
            fit = self._search(name, bounded, pinned, allowed).closest_to(start)
            self._answers.record_obstacles(question, fit.obstacles)
            return fit.version

        try:
            version = self._stored(name, question, bounded.target, ask)
        except NotLocked:
            # The cell was locked without the second step. If its dependencies changed, its resolution is missing too.
            if first is None or bounds.excluding(first):
                raise
            version = first
        if version == first:
            return Choice(version)
        own_bounds = bounds.excluding(first) if first else []
        return Choice(version, first, (*own_bounds, *self._answers.lock.obstacles.get(question, ())))

    def _keeps_earlier_choice(self, name: str, question: str) -> bool:
        """Whether release 0.1.0 locked this cell, with the dependencies that it has now. Its pins then stand."""
        version = self._answers.stored_choice(question)
        locked = self._answers.first_rules_inputs(self._cell)
        if not (locked and isinstance(version, str) and (declared := self._declarations.as_first_released(self._cell))):
            return False
        needs = declared.texts(constraints=False)
        return any({f"{self._with_extras(name)}=={version}", *needs} <= set(inputs.requires) for inputs in locked)

    def _chosen_before(self, name: str, *, everything: bool) -> list[str]:
        """Return the packages that this one gives way to: exact ones, the framework, then the oldest, then the rest."""
        cell = self._cell

        def rank(package: str) -> tuple[bool, ...]:
            wanted = cell.packages[package]
            fixed = bool(wanted.exact or wanted.git or wanted.nightly)
            if package == cell.framework:
                return (not wanted.exact, False)
            # Other packages are chosen for the framework, so only an exact version can come before it.
            return (not wanted.exact, True, not fixed, not wanted.oldest, package not in cell.named)

        order = sorted(cell.packages, key=rank)
        return [other for other in order[: order.index(name)] if everything or other in packages_that_limit(name)]

    def _stored(self, name: str, question: str, target: Target, ask: Callable[[], str | Conflict]) -> str:
        wanted = self._cell.packages[name]
        allowed = "" if wanted.git or wanted.nightly else wanted.specifier
        answer = self._answers.choice(question, self._cell, ask, lambda found: fits(found.partition("@")[0], allowed))
        if isinstance(answer, Conflict):
            raise problem_of(answer, self._cell, target, {})
        return answer

    def _question(self, name: str) -> tuple[str, Inputs]:
        """Return the first step's key in the lock, whose wording must never change, and what uv is asked for it."""
        cell = self._cell
        wanted, options = cell.packages[name], cell.options_of(name)
        asked = f"{name} @ {wanted.git}" if wanted.git else _within_framework(cell, name)
        if name == cell.framework:
            target = self.target(wanted.minor)
            inputs = Inputs(target, (asked,), index=builds.own_index(cell, wanted.minor, target.platform))
            context = f"CUDA {cell.cuda}, " if cell.cuda not in (None, CPU) else ""
        else:
            framework = self.version(cell.framework) if cell.framework else None
            target = self.target(framework)
            pinned = (f"{cell.framework}=={framework}",) if framework and not wanted.git else ()
            # Any build of a release allows the same packages, so the default index will do if it has the release.
            elsewhere = options.index == "pytorch" or (framework and cell.packages[str(cell.framework)].nightly)
            index = builds.own_index(cell, framework, target.platform) if elsewhere else None
            inputs = Inputs(target, (asked, *pinned), index=index)
            context = f"{cell.framework} {framework}, " if pinned else ""
        sources = builds.sources(cell, inputs.index, (name, cell.framework or ""))
        inputs = dataclasses.replace(inputs, sources=sources, lowest=(name,) if wanted.oldest else ())
        held = wanted.specifier != typed(wanted.text).specifier  # by a DLC's pin or a picked range
        value = (wanted.specifier if held else wanted.text) + (f" from {options.index}" if options.index else "")
        # "latest" or a branch from --with means what it does today, whatever the lock has for the same words.
        value += " (--with)" if name in cell.replaced else ""
        return f"{name} {value} for {context}{target}", inputs

    def _with_cell(self, name: str, alone: Inputs, pinned: dict[str, str], specifier: str) -> Inputs:
        """The package comes last, so that uv moves it rather than take the others back to very old releases."""
        cell, declared = self._cell, self._declarations.of(self._cell)
        index = alone.index
        if name != cell.framework and any(cell.options_of(other).index == "pytorch" for other in pinned):
            index = builds.own_index(cell, self.version("torch"), alone.target.platform)
        asked = self._with_extras(name) + specifier
        inputs = build_inputs(cell, declared, alone.target, index, {**pinned, name: asked})
        # A package that is built in the cell cannot be resolved before its own version is chosen.
        unknown = [other for other in inputs.unisolated if other not in pinned]
        requires = (*(text for text in inputs.requires if text != asked), asked)
        return dataclasses.replace(inputs, requires=requires, without=(*inputs.without, *unknown), lowest=())

    def _search(self, name: str, alone: Inputs, pinned: dict[str, str], allowed: str) -> Search:
        cell, answers, oldest = self._cell, self._answers, self._cell.packages[name].oldest
        context = self._with_cell(name, alone, pinned, "")

        def resolve(specifier: str) -> Pins:
            exact = specifier.startswith("==")
            inputs = self._with_cell(name, alone, pinned, specifier if exact else join_specifiers([specifier, allowed]))
            if not exact:
                return answers.probe(inputs, cell, wheels_only=(name,))
            # In the order of the cell's own resolution, which can then reuse this answer.
            axes = {**pinned, name: inputs.requires[-1]}
            first = [axes[package] for package in cell.packages if package in axes]
            return answers.probe(
                dataclasses.replace(inputs, requires=(*dict.fromkeys([*first, *inputs.requires]),)), cell
            )

        def releases() -> list[Version]:
            index = dict(context.sources).get(name)
            listing = answers.listing(name, cell, None if index == context.index else index)
            return listing.versions(allowed, as_of=None, python=alone.target.python)

        return Search(name, oldest, resolve, releases, (*context.requires, *context.constraints))

    def _ask(self, name: str, inputs: Inputs) -> str | Conflict:
        cell, wanted = self._cell, self._cell.packages[name]
        if not cell.options_of(name).isolated and not wanted.git:
            return self._from_listing(name, inputs)
        if inputs.index:
            try:
                return _version_in(self._answers.resolve(inputs, cell), name, with_commit=True)
            except HostError:
                if not inputs.may_fall_back:
                    raise
                inputs = dataclasses.replace(inputs, index=None)
        if name == cell.framework and not (wanted.minor or wanted.nightly or inputs.sources):
            # The default index does not say which releases have a build for this CUDA; the tables do.
            inputs = _narrowed(inputs, join_specifiers(builds.built_for(name, cell.cuda)))
        return _version_in(self._answers.resolve(inputs, cell), name, with_commit=True)

    def _from_listing(self, name: str, inputs: Inputs) -> str | Conflict:
        """uv would have to build each candidate, which cannot be done outside the cell."""
        wanted, target = self._cell.packages[name], inputs.target
        specifier = str(Requirement(inputs.requires[0]).specifier)
        listing = self._answers.listing(name, self._cell, dict(inputs.sources).get(name))
        found = listing.versions(specifier, as_of=target.as_of, python=target.python)
        if not found:
            return Conflict(inputs.requires[:1], "the index has no such release for this Python")
        return str(found[0 if wanted.oldest else -1])


def _version_in(answer: Pins | Conflict, name: str, *, with_commit: bool) -> str | Conflict:
    if isinstance(answer, Conflict):
        return answer
    pin = next(pin for pin in answer if pin.name == name)
    return f"{pin.version}@{pin.git.revision}" if pin.git and with_commit else pin.version.partition("+")[0]


def _narrowed(inputs: Inputs, specifier: str) -> Inputs:
    """Add a specifier to the first requirement, which is the package that is being chosen."""
    asked = Requirement(inputs.requires[0])
    asked.specifier &= specifier
    return dataclasses.replace(inputs, requires=(str(asked), *inputs.requires[1:]))


def _within_framework(cell: Cell, name: str) -> str:
    """transformers names the torch it needs only in an extra, and dropped TensorFlow in 5.0."""
    specifier = cell.packages[name].specifier
    if name == "transformers" and cell.framework == "torch":
        return f"transformers[torch]{specifier}"
    if name == "transformers" and cell.framework == "tensorflow":
        return f"transformers<5,{specifier}".rstrip(",")
    return name + specifier

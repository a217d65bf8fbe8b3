"""Chooses the release that each of a cell's versions comes to.

A version that is not exact is chosen in two steps, and the lock stores each answer. The first step considers only
the cell's Python and framework. The second moves that release as little as the project's dependencies and the known
limits require.
"""

import dataclasses
from collections.abc import Callable

from packaging.requirements import Requirement
from packaging.version import Version

from dlc_matrix.catalog.frameworks import CPU, GLIBC
from dlc_matrix.catalog.limits import find_limiting_packages, find_limits
from dlc_matrix.errors import HostError
from dlc_matrix.locking.bounds import (
    Bounds,
    find_bounds,
    get_ignored_lower_bound,
    join_specifiers,
    require_lower_bounds,
)
from dlc_matrix.locking.conda import find_newest_python
from dlc_matrix.locking.model import Conflict, Pins, ResolveRequest, Target
from dlc_matrix.locking.picks import pick_versions
from dlc_matrix.locking.request import build_request, choose_torch_index, find_package_indexes, get_cuda_specifiers
from dlc_matrix.locking.resolver import NotLockedError, Resolver, make_conflict_error
from dlc_matrix.locking.search import Search
from dlc_matrix.matrix.cell import Cell, choose_os
from dlc_matrix.matrix.versions import OLDEST, parse_version_spec, satisfies
from dlc_matrix.projects.declarations import Declarations
from dlc_matrix.util.text import digest


@dataclasses.dataclass(frozen=True)
class Choice:
    version: str  # for a package from git, followed by an @ and the commit
    # The release that the matrix alone would have chosen, and the requirements that ruled it out.
    unbounded: str | None = None
    obstacles: tuple[str, ...] = ()


class Chooser:
    def __init__(self, resolver: Resolver, declarations: Declarations, platform: str) -> None:
        self._resolver = resolver
        self._declarations = declarations
        self._platform = platform

    def for_cell(self, cell: Cell) -> "CellChooser":
        return CellChooser(
            self._declarations.with_project_indexes(cell), self._resolver, self._declarations, self._platform
        )

    def choose(self, cell: Cell, name: str) -> str:
        return self.for_cell(cell).version(name)

    def pick(self, cell: Cell, name: str) -> list[str]:
        declared = self._declarations.of(cell)
        earlier = self._declarations.as_first_released(cell) if self._resolver.lock.has_first_rules() else None
        return pick_versions(self._declarations.with_project_indexes(cell), name, declared, self._resolver, earlier)


class CellChooser:
    """Chooses the versions of one cell. It is not shared between threads."""

    def __init__(self, cell: Cell, resolver: Resolver, declarations: Declarations, platform: str) -> None:
        self._cell = cell
        self._resolver = resolver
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
        cell, resolver = self._cell, self._resolver
        series = Target(
            cell.settings.platform or self._platform, GLIBC[choose_os(cell, framework_version)], cell.python
        )
        python = cell.python
        if python.count(".") == 1:
            python = str(
                resolver.choice(
                    str(series),
                    cell,
                    lambda: find_newest_python(series, resolver.network(cell), resolver.cancellation),
                    lambda version: version.startswith(f"{cell.python}."),
                )
            )
        return dataclasses.replace(series, python=python, as_of=cell.as_of)

    def _with_extras(self, name: str) -> str:
        extras = self._cell.get_options(name).extras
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
        limited = any(limit.limited == name for limit in find_limits({other: self.version(other) for other in earlier}))
        if not (declared.needs or declared.overrides or limited or wanted.text == OLDEST):
            return Choice(first_step())

        bounds = find_bounds(declared, name, alone.target)
        floor = get_ignored_lower_bound(declared, name, alone.target) if wanted.text == OLDEST else ""
        pinned = {other: self.requirement(other) for other in earlier}
        context = self._with_cell(name, alone, pinned, "")
        beside = digest(context.requires, context.constraints, context.without, context.overrides, floor, length=12)
        second_question = f"{question}, beside dependencies {beside}"
        if self._resolver.stored_choice(second_question) is None and self._keeps_earlier_choice(name, question):
            return Choice(first_step())
        if bounds.exact and satisfies(bounds.exact, wanted.specifier):
            return Choice(bounds.exact, None, tuple(str(one.requirement) for one in bounds.dependencies))
        if bounds.has_url:

            def read_source() -> str | Conflict:
                return _version_in(self._resolver.resolve(context, cell), name, with_commit=False)

            return Choice(self._stored(name, second_question, alone.target, read_source))
        # The default index may have another package of the same name, or none.
        first = None if wanted.text == OLDEST or name in dict(declared.sources) else first_step()
        allowed = join_specifiers([wanted.specifier, bounds.specifier, floor])
        bounded = dataclasses.replace(_narrowed(alone, allowed), sources=context.sources)
        return self._second_step(name, second_question, first, bounds, bounded, pinned)

    def _second_step(
        self,
        name: str,
        question: str,
        first: str | None,
        bounds: Bounds,
        bounded: ResolveRequest,
        pinned: dict[str, str],
    ) -> Choice:
        """`first` is the first step's answer, and `bounded` is its question with the project's bounds added."""
        allowed = str(Requirement(bounded.requires[0]).specifier)

        def ask() -> str | Conflict:
            start = first if first and satisfies(first, allowed) else self._ask(name, bounded)
            if isinstance(start, Conflict):
                return first or start  # locking the cell then names the bound that it conflicts with
            if not self._cell.get_options(name).isolated:
                return start
            fit = self._search(name, bounded, pinned, allowed).closest_to(start)
            self._resolver.record_obstacles(question, fit.obstacles)
            return fit.version

        try:
            version = self._stored(name, question, bounded.target, ask)
        except NotLockedError:
            # The cell was locked without the second step. If its dependencies changed, its resolution is missing too.
            if first is None or bounds.excluding(first):
                raise
            version = first
        if version == first:
            return Choice(version)
        own_bounds = bounds.excluding(first) if first else []
        return Choice(version, first, (*own_bounds, *self._resolver.lock.obstacles.get(question, ())))

    def _keeps_earlier_choice(self, name: str, question: str) -> bool:
        """Whether release 0.1.0 locked this cell, with the dependencies that it has now. Its pins then stand."""
        version = self._resolver.stored_choice(question)
        locked = self._resolver.find_first_rules_requests(self._cell)
        if not (locked and isinstance(version, str) and (declared := self._declarations.as_first_released(self._cell))):
            return False
        needs = declared.texts(constraints=False)
        return any({f"{self._with_extras(name)}=={version}", *needs} <= set(request.requires) for request in locked)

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
        return [other for other in order[: order.index(name)] if everything or other in find_limiting_packages(name)]

    def _stored(self, name: str, question: str, target: Target, ask: Callable[[], str | Conflict]) -> str:
        wanted = self._cell.packages[name]
        allowed = "" if wanted.git or wanted.nightly else wanted.specifier
        answer = self._resolver.choice(
            question, self._cell, ask, lambda found: satisfies(found.partition("@")[0], allowed)
        )
        if isinstance(answer, Conflict):
            raise make_conflict_error(answer, self._cell, target, {})
        return answer

    def _question(self, name: str) -> tuple[str, ResolveRequest]:
        """Return the first step's key in the lock, whose wording must never change, and what uv is asked for it."""
        cell = self._cell
        wanted, options = cell.packages[name], cell.get_options(name)
        asked = f"{name} @ {wanted.git}" if wanted.git else _within_framework(cell, name)
        if name == cell.framework:
            target = self.target(wanted.minor)
            request = ResolveRequest(target, (asked,), index=choose_torch_index(cell, wanted.minor, target.platform))
            context = f"CUDA {cell.cuda}, " if cell.cuda not in (None, CPU) else ""
        else:
            framework = self.version(cell.framework) if cell.framework else None
            target = self.target(framework)
            pinned = (f"{cell.framework}=={framework}",) if framework and not wanted.git else ()
            # Any build of a release allows the same packages, so the default index will do if it has the release.
            elsewhere = options.index == "pytorch" or (framework and cell.packages[str(cell.framework)].nightly)
            index = choose_torch_index(cell, framework, target.platform) if elsewhere else None
            request = ResolveRequest(target, (asked, *pinned), index=index)
            context = f"{cell.framework} {framework}, " if pinned else ""
        sources = find_package_indexes(cell, request.index, (name, cell.framework or ""))
        request = dataclasses.replace(request, sources=sources, lowest=(name,) if wanted.oldest else ())
        held = wanted.specifier != parse_version_spec(wanted.text).specifier  # by a DLC's pin or a picked range
        value = (wanted.specifier if held else wanted.text) + (f" from {options.index}" if options.index else "")
        # "latest" or a branch from --with means what it does today, whatever the lock has for the same words.
        value += " (--with)" if name in cell.replaced else ""
        return f"{name} {value} for {context}{target}", request

    def _with_cell(self, name: str, alone: ResolveRequest, pinned: dict[str, str], specifier: str) -> ResolveRequest:
        """The package comes last, so that uv moves it rather than take the others back to very old releases."""
        cell, declared = self._cell, self._declarations.of(self._cell)
        index = alone.index
        if name != cell.framework and any(cell.get_options(other).index == "pytorch" for other in pinned):
            index = choose_torch_index(cell, self.version("torch"), alone.target.platform)
        asked = self._with_extras(name) + specifier
        request = build_request(cell, declared, alone.target, index, {**pinned, name: asked})
        # A package that is built in the cell cannot be resolved before its own version is chosen.
        unknown = [other for other in request.unisolated if other not in pinned]
        requires = (*(text for text in request.requires if text != asked), asked)
        return dataclasses.replace(request, requires=requires, without=(*request.without, *unknown), lowest=())

    def _search(self, name: str, alone: ResolveRequest, pinned: dict[str, str], allowed: str) -> Search:
        cell, resolver, oldest = self._cell, self._resolver, self._cell.packages[name].oldest
        context = self._with_cell(name, alone, pinned, "")

        def resolve(specifier: str) -> Pins:
            exact = specifier.startswith("==")
            request = self._with_cell(
                name, alone, pinned, specifier if exact else join_specifiers([specifier, allowed])
            )
            if not exact:
                return resolver.probe(request, cell, wheels_only=(name,))
            # In the order of the cell's own resolution, which can then reuse this answer.
            axes = {**pinned, name: request.requires[-1]}
            first = [axes[package] for package in cell.packages if package in axes]
            return resolver.probe(
                dataclasses.replace(request, requires=(*dict.fromkeys([*first, *request.requires]),)), cell
            )

        def releases() -> list[Version]:
            index = dict(context.sources).get(name)
            listing = resolver.listing(name, cell, None if index == context.index else index)
            return listing.versions(allowed, as_of=None, python=alone.target.python)

        return Search(name, oldest, resolve, releases, (*context.requires, *context.constraints))

    def _ask(self, name: str, request: ResolveRequest) -> str | Conflict:
        cell, wanted = self._cell, self._cell.packages[name]
        if not cell.get_options(name).isolated and not wanted.git:
            return self._from_listing(name, request)
        if request.index:
            try:
                return _version_in(self._resolver.resolve(request, cell), name, with_commit=True)
            except HostError:
                if not request.may_fall_back:
                    raise
                request = dataclasses.replace(request, index=None)
        if name == cell.framework and not (wanted.minor or wanted.nightly or request.sources):
            # The default index does not say which releases have a build for this CUDA; the tables do.
            request = _narrowed(request, join_specifiers(get_cuda_specifiers(name, cell.cuda)))
        return _version_in(self._resolver.resolve(request, cell), name, with_commit=True)

    def _from_listing(self, name: str, request: ResolveRequest) -> str | Conflict:
        """uv would have to build each candidate, which cannot be done outside the cell."""
        wanted, target = self._cell.packages[name], request.target
        specifier = str(Requirement(request.requires[0]).specifier)
        listing = self._resolver.listing(name, self._cell, dict(request.sources).get(name))
        found = listing.versions(specifier, as_of=target.as_of, python=target.python)
        if not found:
            return Conflict(request.requires[:1], "the index has no such release for this Python")
        return str(found[0 if wanted.oldest else -1])


def _version_in(answer: Pins | Conflict, name: str, *, with_commit: bool) -> str | Conflict:
    if isinstance(answer, Conflict):
        return answer
    pin = next(pin for pin in answer if pin.name == name)
    return f"{pin.version}@{pin.git.revision}" if pin.git and with_commit else pin.version.partition("+")[0]


def _narrowed(request: ResolveRequest, specifier: str) -> ResolveRequest:
    """Add a specifier to the first requirement, which is the package that is being chosen."""
    asked = Requirement(request.requires[0])
    asked.specifier &= specifier
    return dataclasses.replace(request, requires=(str(asked), *request.requires[1:]))


def _within_framework(cell: Cell, name: str) -> str:
    """transformers names the torch it needs only in an extra, and dropped TensorFlow in 5.0."""
    specifier = cell.packages[name].specifier
    if name == "transformers" and cell.framework == "torch":
        return f"transformers[torch]{specifier}"
    if name == "transformers" and cell.framework == "tensorflow":
        return f"transformers<5,{specifier}".rstrip(",")
    return name + specifier

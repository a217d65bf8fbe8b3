"""Chooses the release to use for each package that a cell names.

A version that is not exact is chosen in two steps, and the lock stores the result of each. The first step considers
only the cell's Python and framework. The second changes that release as little as the project's dependencies and the
known limits require.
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
    version: str  # For a package from git, this is "version@commit".
    # The release that the matrix alone would have chosen, and the requirements that ruled it out.
    unbounded: str | None = None
    obstacles: tuple[str, ...] = ()


class Chooser:
    """Provides the version lookups that the matrix package needs while it expands a matrix."""

    def __init__(self, resolver: Resolver, declarations: Declarations, platform: str) -> None:
        self._resolver = resolver
        self._declarations = declarations
        self._platform = platform

    def for_cell(self, cell: Cell) -> "CellChooser":
        return CellChooser(
            self._declarations.add_project_indexes(cell), self._resolver, self._declarations, self._platform
        )

    def choose(self, cell: Cell, name: str) -> str:
        return self.for_cell(cell).choose_version(name)

    def pick(self, cell: Cell, name: str) -> list[str]:
        declared = self._declarations.for_cell(cell)
        earlier = self._declarations.read_as_first_release(cell) if self._resolver.lock.has_first_rules() else None
        return pick_versions(self._declarations.add_project_indexes(cell), name, declared, self._resolver, earlier)


class CellChooser:
    """Chooses the versions of one cell. It is not shared between threads."""

    def __init__(self, cell: Cell, resolver: Resolver, declarations: Declarations, platform: str) -> None:
        self._cell = cell
        self._resolver = resolver
        self._declarations = declarations
        self._platform = platform
        self.choices: dict[str, Choice] = {}

    def choose_version(self, name: str) -> str:
        return self._get_choice(name).version.partition("@")[0]

    def get_requirement(self, name: str, *, floating: bool = False) -> str:
        """Return a requirement that pins the chosen version.

        If `floating` is true, it allows all that the matrix allows.
        """
        spec = self._cell.packages[name]
        if floating:
            return self._name_with_extras(name) + spec.specifier
        version, _, commit = self._get_choice(name).version.partition("@")
        if spec.git:
            return f"{self._name_with_extras(name)} @ {dataclasses.replace(spec.git, revision=commit)}"
        return f"{self._name_with_extras(name)}=={version}"

    def choose_target(self, framework_version: str | None) -> Target:
        """Return the cell's target. A Python version without a patch number gets the newest patch on conda-forge."""
        cell, resolver = self._cell, self._resolver
        series = Target(
            cell.settings.platform or self._platform, GLIBC[choose_os(cell, framework_version)], cell.python
        )
        python = cell.python
        if python.count(".") == 1:
            python = str(
                resolver.get_choice(
                    str(series),
                    cell,
                    lambda: find_newest_python(series, resolver.get_network(cell), resolver.cancellation),
                    lambda version: version.startswith(f"{cell.python}."),
                )
            )
        return dataclasses.replace(series, python=python, as_of=cell.as_of)

    def _name_with_extras(self, name: str) -> str:
        extras = self._cell.get_options(name).extras
        return name + (f"[{','.join(extras)}]" if extras else "")

    def _get_choice(self, name: str) -> Choice:
        if name not in self.choices:
            exact = self._cell.packages[name].exact
            self.choices[name] = Choice(exact) if exact else self._choose(name)
        return self.choices[name]

    def _choose(self, name: str) -> Choice:
        cell, spec = self._cell, self._cell.packages[name]
        lock_key, first_request = self._describe_first_step(name)

        def first_step() -> str:
            return self._get_or_compute(
                name, lock_key, first_request.target, lambda: self._resolve_version(name, first_request)
            )

        if spec.git or spec.nightly:
            return Choice(first_step())
        declared = self._declarations.for_cell(cell)
        require_lower_bounds(cell, declared)
        earlier = self._list_prior_packages(name, everything=bool(declared.dependencies))
        limited = any(
            limit.limited == name for limit in find_limits({other: self.choose_version(other) for other in earlier})
        )
        if not (declared.dependencies or declared.overrides or limited or spec.text == OLDEST):
            return Choice(first_step())

        bounds = find_bounds(declared, name, first_request.target)
        floor = get_ignored_lower_bound(declared, name, first_request.target) if spec.text == OLDEST else ""
        pinned = {other: self.get_requirement(other) for other in earlier}
        context = self._build_cell_request(name, first_request, pinned, "")
        dependencies_hash = digest(
            context.requires, context.constraints, context.without, context.overrides, floor, length=12
        )
        # This wording is part of the lock's format too.
        second_key = f"{lock_key}, beside dependencies {dependencies_hash}"
        if self._resolver.peek_choice(second_key) is None and self._keeps_earlier_choice(name, lock_key):
            return Choice(first_step())
        if bounds.exact and satisfies(bounds.exact, spec.specifier):
            return Choice(bounds.exact, None, tuple(str(dependency.requirement) for dependency in bounds.dependencies))
        if bounds.has_url:

            def read_source() -> str | Conflict:
                return _extract_version(self._resolver.resolve(context, cell), name, with_commit=False)

            return Choice(self._get_or_compute(name, second_key, first_request.target, read_source))
        # The first step is skipped for a package with its own index, because the default index may not have that
        # package.
        first = None if spec.text == OLDEST or name in dict(declared.sources) else first_step()
        allowed = join_specifiers([spec.specifier, bounds.specifier, floor])
        bounded = dataclasses.replace(_add_specifier(first_request, allowed), sources=context.sources)
        return self._run_second_step(name, second_key, first, bounds, bounded, pinned)

    def _run_second_step(
        self,
        name: str,
        lock_key: str,
        first: str | None,
        bounds: Bounds,
        bounded: ResolveRequest,
        pinned: dict[str, str],
    ) -> Choice:
        """`first` is the first step's version, and `bounded` is the first step's request with the project's bounds
        added.
        """
        allowed = str(Requirement(bounded.requires[0]).specifier)

        def compute() -> str | Conflict:
            start = first if first and satisfies(first, allowed) else self._resolve_version(name, bounded)
            if isinstance(start, Conflict):
                return first or start  # Resolving the cell will then report which bound conflicts.
            if not self._cell.get_options(name).isolated:
                return start
            fit = self._make_search(name, bounded, pinned, allowed).find_closest(start)
            self._resolver.record_obstacles(lock_key, fit.obstacles)
            return fit.version

        try:
            version = self._get_or_compute(name, lock_key, bounded.target, compute)
        except NotLockedError:
            # The cell was locked without the second step. If its dependencies changed, its resolution is missing too.
            if first is None or bounds.list_unmet(first):
                raise
            version = first
        if version == first:
            return Choice(version)
        own_bounds = bounds.list_unmet(first) if first else []
        return Choice(version, first, (*own_bounds, *self._resolver.lock.obstacles.get(lock_key, ())))

    def _keeps_earlier_choice(self, name: str, lock_key: str) -> bool:
        """Return whether release 0.1.0 locked this cell with its current dependencies. If so, its pins are kept."""
        version = self._resolver.peek_choice(lock_key)
        locked = self._resolver.find_first_rules_requests(self._cell)
        if not (
            locked and isinstance(version, str) and (declared := self._declarations.read_as_first_release(self._cell))
        ):
            return False
        needs = declared.list_requirements(constraints=False)
        return any(
            {f"{self._name_with_extras(name)}=={version}", *needs} <= set(request.requires) for request in locked
        )

    def _list_prior_packages(self, name: str, *, everything: bool) -> list[str]:
        """Return the packages that are chosen before this one, and that it must be compatible with.

        Exact versions come first, then the framework, then the packages set to "oldest", and then the rest. Unless
        `everything` is true, only packages that may put a known limit on this one are returned.
        """
        cell = self._cell

        def rank(package: str) -> tuple[bool, ...]:
            spec = cell.packages[package]
            fixed = bool(spec.exact or spec.git or spec.nightly)
            if package == cell.framework:
                return (not spec.exact, False)
            # Other packages are chosen for the framework, so only an exact version can come before it.
            return (not spec.exact, True, not fixed, not spec.oldest, package not in cell.named)

        order = sorted(cell.packages, key=rank)
        return [other for other in order[: order.index(name)] if everything or other in find_limiting_packages(name)]

    def _get_or_compute(self, name: str, lock_key: str, target: Target, compute: Callable[[], str | Conflict]) -> str:
        spec = self._cell.packages[name]
        allowed = "" if spec.git or spec.nightly else spec.specifier
        result = self._resolver.get_choice(
            lock_key, self._cell, compute, lambda found: satisfies(found.partition("@")[0], allowed)
        )
        if isinstance(result, Conflict):
            raise make_conflict_error(result, self._cell, target, {})
        return result

    def _describe_first_step(self, name: str) -> tuple[str, ResolveRequest]:
        """Return the first step's key in the lock, and its request.

        Changing the key's wording makes every lock stale.
        """
        cell = self._cell
        spec, options = cell.packages[name], cell.get_options(name)
        requirement = f"{name} @ {spec.git}" if spec.git else _build_first_requirement(cell, name)
        if name == cell.framework:
            target = self.choose_target(spec.minor)
            request = ResolveRequest(
                target, (requirement,), index=choose_torch_index(cell, spec.minor, target.platform)
            )
            context = f"CUDA {cell.cuda}, " if cell.cuda not in (None, CPU) else ""
        else:
            framework = self.choose_version(cell.framework) if cell.framework else None
            target = self.choose_target(framework)
            pinned = (f"{cell.framework}=={framework}",) if framework and not spec.git else ()
            # All builds of a release have the same requirements, so the default index is enough if it has the release.
            needs_torch_index = options.index == "pytorch" or (framework and cell.packages[str(cell.framework)].nightly)
            index = choose_torch_index(cell, framework, target.platform) if needs_torch_index else None
            request = ResolveRequest(target, (requirement, *pinned), index=index)
            context = f"{cell.framework} {framework}, " if pinned else ""
        sources = find_package_indexes(cell, request.index, (name, cell.framework or ""))
        request = dataclasses.replace(request, sources=sources, lowest=(name,) if spec.oldest else ())
        # A DLC's pin or a picked range may have restricted the version.
        restricted = spec.specifier != parse_version_spec(spec.text).specifier
        value = (spec.specifier if restricted else spec.text) + (f" from {options.index}" if options.index else "")
        # This gets a separate key, so that "latest" or a branch from --with is looked up again instead of being read
        # from the lock.
        value += " (--with)" if name in cell.replaced else ""
        return f"{name} {value} for {context}{target}", request

    def _build_cell_request(
        self, name: str, first_request: ResolveRequest, pinned: dict[str, str], specifier: str
    ) -> ResolveRequest:
        """Return a request for this package together with the project's dependencies and the `pinned` packages.

        The package is listed last, so that uv changes its version instead of taking very old releases of the others.
        """
        cell, declared = self._cell, self._declarations.for_cell(self._cell)
        index = first_request.index
        if name != cell.framework and any(cell.get_options(other).index == "pytorch" for other in pinned):
            index = choose_torch_index(cell, self.choose_version("torch"), first_request.target.platform)
        requirement = self._name_with_extras(name) + specifier
        request = build_request(cell, declared, first_request.target, index, {**pinned, name: requirement})
        # A package that is built in the cell cannot be resolved before its own version is chosen.
        unknown = [other for other in request.unisolated if other not in pinned]
        requires = (*(text for text in request.requires if text != requirement), requirement)
        return dataclasses.replace(request, requires=requires, without=(*request.without, *unknown), lowest=())

    def _make_search(self, name: str, first_request: ResolveRequest, pinned: dict[str, str], allowed: str) -> Search:
        cell, resolver, oldest = self._cell, self._resolver, self._cell.packages[name].oldest
        context = self._build_cell_request(name, first_request, pinned, "")

        def resolve(specifier: str) -> Pins:
            exact = specifier.startswith("==")
            request = self._build_cell_request(
                name, first_request, pinned, specifier if exact else join_specifiers([specifier, allowed])
            )
            if not exact:
                return resolver.probe(request, cell, wheels_only=(name,))
            # Use the same order as the cell's final request, which can then reuse this result.
            axes = {**pinned, name: request.requires[-1]}
            first = [axes[package] for package in cell.packages if package in axes]
            return resolver.probe(
                dataclasses.replace(request, requires=(*dict.fromkeys([*first, *request.requires]),)), cell
            )

        def list_releases() -> list[Version]:
            index = dict(context.sources).get(name)
            listing = resolver.get_listing(name, cell, None if index == context.index else index)
            return listing.versions(allowed, as_of=None, python=first_request.target.python)

        return Search(name, oldest, resolve, list_releases, (*context.requires, *context.constraints))

    def _resolve_version(self, name: str, request: ResolveRequest) -> str | Conflict:
        cell, spec = self._cell, self._cell.packages[name]
        if not cell.get_options(name).isolated and not spec.git:
            return self._choose_from_listing(name, request)
        if request.index:
            try:
                return _extract_version(self._resolver.resolve(request, cell), name, with_commit=True)
            except HostError:
                if not request.may_fall_back:
                    raise
                request = dataclasses.replace(request, index=None)
        if name == cell.framework and not (spec.minor or spec.nightly or request.sources):
            # The default index does not say which releases have a build for this CUDA version, but the catalog does.
            request = _add_specifier(request, join_specifiers(get_cuda_specifiers(name, cell.cuda)))
        return _extract_version(self._resolver.resolve(request, cell), name, with_commit=True)

    def _choose_from_listing(self, name: str, request: ResolveRequest) -> str | Conflict:
        """Choose from the index's list of releases.

        uv would have to build each candidate, which works only in the cell.
        """
        spec, target = self._cell.packages[name], request.target
        specifier = str(Requirement(request.requires[0]).specifier)
        listing = self._resolver.get_listing(name, self._cell, dict(request.sources).get(name))
        found = listing.versions(specifier, as_of=target.as_of, python=target.python)
        if not found:
            return Conflict(request.requires[:1], "the index has no such release for this Python")
        return str(found[0 if spec.oldest else -1])


def _extract_version(result: Pins | Conflict, name: str, *, with_commit: bool) -> str | Conflict:
    if isinstance(result, Conflict):
        return result
    pin = next(pin for pin in result if pin.name == name)
    return f"{pin.version}@{pin.git.revision}" if pin.git and with_commit else pin.version.partition("+")[0]


def _add_specifier(request: ResolveRequest, specifier: str) -> ResolveRequest:
    """Add a specifier to the first requirement, which is the package that is being chosen."""
    requirement = Requirement(request.requires[0])
    requirement.specifier &= specifier
    return dataclasses.replace(request, requires=(str(requirement), *request.requires[1:]))


def _build_first_requirement(cell: Cell, name: str) -> str:
    """transformers declares the torch version that it needs only in an extra, and it dropped TensorFlow in 5.0."""
    specifier = cell.packages[name].specifier
    if name == "transformers" and cell.framework == "torch":
        return f"transformers[torch]{specifier}"
    if name == "transformers" and cell.framework == "tensorflow":
        return f"transformers<5,{specifier}".rstrip(",")
    return name + specifier

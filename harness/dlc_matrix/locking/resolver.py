"""Looks up versions and resolutions in the lock, and resolves them against the index when the policy allows.

The lock has two kinds of entry. A choice is the version selected for one package, and it is stored under a descriptive
key. A resolution is the full set of pins for a `ResolveRequest`.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING

from packaging.requirements import Requirement

from dlc_matrix.errors import BuildError, CellError, HostError
from dlc_matrix.host.network import Network
from dlc_matrix.locking import uv
from dlc_matrix.locking.limits import resolve_within_limits
from dlc_matrix.locking.lockfile import FIRST_RULES, Lock, Resolution
from dlc_matrix.locking.model import Conflict, Pins, ResolveRequest, Target, list_index_releases
from dlc_matrix.locking.substitutes import SubstituteStore, is_substitute
from dlc_matrix.locking.uv import UnsatisfiableError
from dlc_matrix.matrix.axes import AXES
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation, Once
from dlc_matrix.util.text import join_names

if TYPE_CHECKING:
    from dlc_matrix.locking.index import IndexListing


class UpdatePolicy(Enum):
    """Which entries of the lock may be resolved against the index."""

    NOTHING = auto()  # Use only the lock, as with --locked.
    MISSING = auto()  # Keep the existing entries, and add those that are missing.
    EVERYTHING = auto()  # Resolve every entry again, as with --upgrade.


class NotLockedError(CellError):
    """The lock has no entry for something that a cell needs, and the policy does not allow adding one."""

    def __init__(self, entry: str) -> None:
        super().__init__(ReasonCode.NOT_LOCKED, f"it has no {entry}")


class InconsistentLockError(NotLockedError):
    """The lock has an entry that contradicts its own request, for example after a bad merge."""

    def __init__(self, message: str) -> None:
        CellError.__init__(self, ReasonCode.NOT_LOCKED, message)


class Resolver:
    """Resolves each request at most once. It is safe to share between threads."""

    def __init__(
        self,
        lock: Lock,
        policy: UpdatePolicy,
        network: Callable[[], Network],
        cancellation: Cancellation,
        substitutes: SubstituteStore | None = None,
    ) -> None:
        self.lock = lock
        self.cancellation = cancellation
        # These record the entries that were used, so that the others can be pruned. Each request maps to cell ids.
        self.used_choices: set[str] = set()
        self.used_requests: dict[ResolveRequest, set[str]] = {}
        self._policy = policy
        self._network = network
        self._substitutes = substitutes
        self._reachable: Once[bool] = Once()
        self._initial_resolutions = dict(lock.resolutions)
        self._choices: Once[str | Conflict] = Once()
        self._resolutions: Once[Resolution] = Once()
        self._solutions: Once[Pins] = Once()
        self._listings: Once[IndexListing] = Once()
        self._unreachable_indexes: dict[str, HostError] = {}

    def get_network(self, cell: Cell) -> Network:
        return self._network().with_indexes(cell.indexes)

    def get_listing(self, name: str, cell: Cell, index: str | None = None) -> "IndexListing":
        from dlc_matrix.locking.index import IndexListing  # It is slow to import.

        key = (name, index, *cell.indexes.items())
        return self._listings.get(key, lambda: IndexListing(name, self.get_network(cell), index))

    def peek_choice(self, lock_key: str) -> str | Conflict | None:
        """Return the stored choice if the policy allows reusing it, without marking it as used."""
        stored = self.lock.choices.get(lock_key)
        return stored if self._is_reusable(stored) else None

    def record_obstacles(self, lock_key: str, requirements: tuple[str, ...]) -> None:
        """Store the requirements that kept a choice from being the newest or oldest release."""
        if requirements:
            self.lock.obstacles[lock_key] = requirements
        else:
            self.lock.obstacles.pop(lock_key, None)

    def find_first_rules_requests(self, cell: Cell) -> list[ResolveRequest]:
        """Return the requests that release 0.1.0 resolved for this cell, if their entries can still be reused."""
        return [
            request
            for request, resolution in self._initial_resolutions.items()
            if resolution.rules == FIRST_RULES
            and cell.id in resolution.cells
            and (cell.id, request.target.platform) not in self.lock.renewed
            and self._is_reusable(resolution.result)
            and self.lock.resolutions.get(request) is resolution
            and not (is_substitute(resolution, request, cell) and self._can_replace_substitute(request, cell))
        ]

    def get_choice(
        self, lock_key: str, cell: Cell, compute: Callable[[], str | Conflict], is_valid: Callable[[str], bool]
    ) -> str | Conflict:
        """Return the stored choice, or compute and store a new one.

        A stored version that fails `is_valid` is not used.
        """
        self.used_choices.add(lock_key)
        stored = self.lock.choices.get(lock_key)
        if isinstance(stored, str) and not is_valid(stored):
            if self._policy is UpdatePolicy.NOTHING:
                raise InconsistentLockError(f"it has {stored} as the choice of {lock_key}")
            stored = None
        if stored is not None and self._is_reusable(stored):
            return stored
        if self._policy is UpdatePolicy.NOTHING:
            raise NotLockedError(f"choice of {lock_key}")
        fresh = self._choices.get((lock_key, *cell.indexes.items()), compute)
        self.lock.choices[lock_key] = stored if stored and self._both_conflict(stored, fresh) else fresh
        return fresh

    def get_resolution(self, request: ResolveRequest, cell: Cell, *, trusted: Mapping[str, str]) -> Resolution:
        """Return the stored resolution, or resolve the request and store the result.

        The `trusted` versions are kept where possible, and known limits do not apply between two of them.
        """
        self.used_requests.setdefault(request, set()).add(cell.id)
        stored = self.lock.resolutions.get(request)
        if stored and stored.damage:
            if self._policy is UpdatePolicy.NOTHING:
                raise InconsistentLockError(stored.damage)
            stored = None
        # Release 0.1.0 stored substitutes in the lock.
        old_substitute = stored if stored and is_substitute(stored, request, cell) else None
        if stored and not old_substitute and self._is_reusable(stored.result):
            return stored
        substitute = old_substitute or self._load_substitute(request, stored)
        may_reuse = cell.settings.substitutes and self._policy is not UpdatePolicy.EVERYTHING
        if substitute and may_reuse and not self._can_replace_substitute(request, cell):
            return substitute
        if self._policy is UpdatePolicy.NOTHING:
            requirements = ", ".join(request.requires)
            raise NotLockedError(
                f"build from {request.index}, only a substitute" if substitute else f"resolution of {requirements}"
            )
        fresh = self._resolutions.get(
            (request, *cell.indexes.items()), lambda: self._resolve_or_fall_back(request, cell, substitute, trusted)
        )
        if not is_substitute(fresh, request, cell):
            if not (stored and self._both_conflict(stored.result, fresh.result)):
                self.lock.resolutions[request] = dataclasses.replace(fresh, fallback=False)
                self.lock.renewed.add((cell.id, request.target.platform))
        elif substitute and may_reuse:
            return substitute
        elif cell.settings.substitutes:
            if old_substitute:
                self.lock.resolutions.pop(request, None)
            self._save_substitute(request, None if old_substitute else stored, fresh)
        return fresh

    def find_substitute(self, request: ResolveRequest, cell: Cell, pins: Pins) -> Pins | None:
        """Return the closest pins from the default index, if some of the locked `pins` are on an unreachable index."""
        needs_index = request.may_fall_back and any(pin.index == request.index for pin in pins)
        if not needs_index or self._is_reachable(request, cell):
            return None
        locked = Resolution((cell.id,), pins)
        substitute = self._load_substitute(request, locked)
        if substitute is None:
            result = self._resolve_within_limits(
                dataclasses.replace(request, index=None), cell, list_index_releases(pins), {}
            )
            if isinstance(result, Conflict):
                return None
            substitute = Resolution((cell.id,), result, fallback=True)
            self._save_substitute(request, locked, substitute)
        return None if isinstance(substitute.result, Conflict) else substitute.result

    def resolve(self, request: ResolveRequest, cell: Cell) -> Pins | Conflict:
        """Resolve against the index, without the known limits and without storing the result."""
        try:
            return self._solve(request, cell, {})
        except UnsatisfiableError as error:
            return minimize_conflict(request, str(error), lambda variant: self._solve(variant, cell, {}))

    def probe(self, request: ResolveRequest, cell: Cell, *, wheels_only: Sequence[str] = ()) -> Pins:
        """Resolve within the known limits, with any build of the framework. Raise UnsatisfiableError on a conflict."""

        def solve(attempt: ResolveRequest) -> Pins:
            try:
                return self._solve(attempt, cell, {}, wheels_only)
            except HostError:
                if not attempt.may_fall_back:
                    raise
                return self._solve(dataclasses.replace(attempt, index=None), cell, {}, wheels_only)

        return resolve_within_limits(request, solve, {})

    def _resolve_or_fall_back(
        self, request: ResolveRequest, cell: Cell, substitute: Resolution | None, trusted: Mapping[str, str]
    ) -> Resolution:
        preferred = self._find_preferred_versions(request, cell)
        if substitute and not isinstance(substitute.result, Conflict) and self._policy is UpdatePolicy.MISSING:
            preferred |= list_index_releases(substitute.result)
        try:
            return Resolution((cell.id,), self._resolve_within_limits(request, cell, preferred, trusted))
        except HostError:
            if not request.may_fall_back:
                raise
            result = self._resolve_within_limits(dataclasses.replace(request, index=None), cell, preferred, trusted)
            if isinstance(result, Conflict):
                raise  # Report the unreachable index, because the right build may not have this conflict.
            return Resolution((cell.id,), result, fallback=True)

    def _resolve_within_limits(
        self, request: ResolveRequest, cell: Cell, preferred: Mapping[str, str], trusted: Mapping[str, str]
    ) -> Pins | Conflict:
        def solve(variant: ResolveRequest) -> Pins:
            return self._solve(variant, cell, {**preferred, **trusted})

        try:
            return resolve_within_limits(request, solve, trusted)
        except UnsatisfiableError as error:
            return minimize_conflict(request, str(error), solve)

    def _load_substitute(self, request: ResolveRequest, replaced: Resolution | None) -> Resolution | None:
        return self._substitutes.load(request, replaced) if self._substitutes and request.may_fall_back else None

    def _save_substitute(self, request: ResolveRequest, replaced: Resolution | None, substitute: Resolution) -> None:
        if self._substitutes:
            self._substitutes.save(request, replaced, substitute)

    def _can_replace_substitute(self, request: ResolveRequest, cell: Cell) -> bool:
        return self._policy is not UpdatePolicy.NOTHING and self._is_reachable(request, cell)

    def _is_reachable(self, request: ResolveRequest, cell: Cell) -> bool:
        from dlc_matrix.locking.index import is_torch_index_reachable  # It is slow to import.

        index, network = str(request.index), self.get_network(cell)
        return self._reachable.get(network.index_url(index), lambda: is_torch_index_reachable(index, network))

    def _solve(
        self, request: ResolveRequest, cell: Cell, preferred: Mapping[str, str], wheels_only: Sequence[str] = ()
    ) -> Pins:
        network = self.get_network(cell)
        index_url = network.index_url(request.index) if request.index else None
        if index_url in self._unreachable_indexes:
            raise self._unreachable_indexes[index_url]  # Fail at once, or uv would repeat its retries for every cell.
        # The last step of a version search is often the same request as the cell's resolution, so results are cached.
        key = (request, tuple(preferred.items()), tuple(wheels_only), *cell.indexes.items())
        try:
            return self._solutions.get(
                key, lambda: uv.resolve(request, network, self.cancellation, preferred, wheels_only)
            )
        except HostError as error:
            if index_url and index_url.rpartition("@")[2] in error.message:
                self._unreachable_indexes[index_url] = error
            raise

    def _is_reusable(self, result: object) -> bool:
        # A conflict is stored so that --locked can run the other cells. It is resolved again whenever the policy
        # allows.
        if isinstance(result, Conflict):
            return self._policy is UpdatePolicy.NOTHING
        return self._policy is not UpdatePolicy.EVERYTHING

    def _both_conflict(self, stored: object, fresh: object) -> bool:
        """If both are conflicts, the stored one is kept, so that a change in uv's wording does not change the lock."""
        both = isinstance(stored, Conflict) and isinstance(fresh, Conflict)
        return both and self._policy is not UpdatePolicy.EVERYTHING

    def _find_preferred_versions(self, request: ResolveRequest, cell: Cell) -> dict[str, str]:
        """Return the cell's previous pins, or those of the most similar cell.

        Preferring these keeps changes to the lock small, and lets cells share image layers.
        """
        if self._policy is UpdatePolicy.EVERYTHING:
            return {}
        best: tuple[bool, int] = (False, 0)
        preferred: dict[str, str] = {}
        for other, resolution in self._initial_resolutions.items():
            comparable = (other.target.platform, other.target.as_of) == (
                request.target.platform,
                request.target.as_of,
            )
            shared = {text for text in other.requires if "==" in text} & set(request.requires)
            similarity = (cell.id in resolution.cells, len(shared) + (other.target == request.target))
            if comparable and similarity > best and not isinstance(resolution.result, Conflict):
                best, preferred = similarity, {pin.name: pin.version for pin in resolution.result}
        return preferred


def minimize_conflict(request: ResolveRequest, detail: str, resolve: Callable[[ResolveRequest], object]) -> Conflict:
    """Find a minimal set of conflicting requirements, by removing each one without which the conflict remains."""
    culprits = (*request.requires, *request.constraints)
    mentioned = set(re.findall(r"[\w.-]+", detail))
    # A project may have a hundred requirements, so first try removing all that uv's message does not mention.
    unmentioned = [text for text in culprits if Requirement(text).name not in mentioned]
    for removed in [unmentioned, *([text] for text in culprits)]:
        remaining = tuple(text for text in culprits if text not in removed)
        requires = tuple(text for text in request.requires if text in remaining)
        if not requires or remaining == culprits:
            continue
        constraints = tuple(text for text in request.constraints if text in remaining)
        try:
            resolve(dataclasses.replace(request, requires=requires, constraints=constraints))
        except UnsatisfiableError as error:
            culprits, detail = remaining, str(error)
        except BuildError:
            continue  # uv chose a release whose metadata it cannot read, which says nothing about the conflict.
    return Conflict(culprits, detail)


def make_conflict_error(conflict: Conflict, cell: Cell, target: Target, origins: Mapping[str, str]) -> BuildError:
    """Describe a conflict in the matrix's terms. `origins` has the location of each of the project's requirements."""
    culprits = conflict.culprits
    described = join_names(
        f"{text} ({origins[text]})" if text in origins else _describe_requirement(Requirement(text), cell)
        for text in culprits
    )
    bounded = [name for text in culprits if text in origins and (name := Requirement(text).name) in cell.packages]
    ignore_hint = f'set ignore-bounds = ["{bounded[0]}"], ' if bounded else ""
    if len(conflict.culprits) == 1:
        summary = f"{described} cannot be installed on {target}; check the name and version, or exclude this cell"
    else:
        summary = f"{described} cannot be installed together on {target}; change one, {ignore_hint}or exclude this cell"
    return BuildError(ReasonCode.CONFLICT, f"{summary}\n{conflict.detail}")


def _describe_requirement(requirement: Requirement, cell: Cell) -> str:
    name = requirement.name
    if name not in cell.packages:
        return f"{name} (which every cell has)" if not requirement.specifier else f"{requirement} (as in the DLC)"
    notes = [cell.places[name]] if name in cell.places else []
    if (
        requirement.specifier
        and not cell.packages[name].exact
        and str(requirement.specifier) != cell.packages[name].specifier
    ):
        notes.append(f"which is {str(requirement.specifier).removeprefix('==')} here")
    key = name if name in AXES else f"packages.{name}"
    return f'{key} = "{cell.shown_axes[name]}"' + (f" ({', '.join(notes)})" if notes else "")

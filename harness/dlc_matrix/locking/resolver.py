"""Answers a question from the lock where it can, and from the index where it must."""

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
from dlc_matrix.locking.model import Conflict, Pins, ResolveRequest, Target
from dlc_matrix.locking.uv import UnsatisfiableError
from dlc_matrix.matrix.axes import AXES
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.util.concurrency import Cancellation, Once
from dlc_matrix.util.text import join_names

if TYPE_CHECKING:
    from dlc_matrix.locking.index import IndexListing


class UpdatePolicy(Enum):
    NOTHING = auto()
    MISSING = auto()
    EVERYTHING = auto()


class NotLockedError(CellError):
    def __init__(self, question: str) -> None:
        super().__init__("not-locked", f"it has no {question}")


class InconsistentLockError(NotLockedError):
    """The lock has an answer, but not one that could have been given."""

    def __init__(self, message: str) -> None:
        CellError.__init__(self, "not-locked", message)


class Resolver:
    """Safe to share between threads. Each question is put to the index at most once."""

    def __init__(
        self, lock: Lock, policy: UpdatePolicy, network: Callable[[], Network], cancellation: Cancellation
    ) -> None:
        self.lock = lock
        self.cancellation = cancellation
        # What was needed, so that the rest can be pruned from the lock.
        self.used_choices: set[str] = set()
        self.used_requests: dict[ResolveRequest, set[str]] = {}
        self._policy = policy
        self._network = network
        self._earlier = dict(lock.resolutions)
        self._choices: Once[str | Conflict] = Once()
        self._resolutions: Once[Resolution] = Once()
        self._solutions: Once[Pins] = Once()
        self._listings: Once[IndexListing] = Once()
        self._silent_indexes: dict[str, HostError] = {}

    def network(self, cell: Cell) -> Network:
        return self._network().with_indexes(cell.indexes)

    def listing(self, name: str, cell: Cell, index: str | None = None) -> "IndexListing":
        from dlc_matrix.locking.index import IndexListing  # slow to import

        key = (name, index, *cell.indexes.items())
        return self._listings.get(key, lambda: IndexListing(name, self.network(cell), index))

    def stored_choice(self, question: str) -> str | Conflict | None:
        """Return the lock's answer if it still stands, without marking it as used."""
        stored = self.lock.choices.get(question)
        return stored if self._stands(stored) else None

    def record_obstacles(self, question: str, requirements: tuple[str, ...]) -> None:
        if requirements:
            self.lock.obstacles[question] = requirements
        else:
            self.lock.obstacles.pop(question, None)

    def find_first_rules_requests(self, cell: Cell) -> list[ResolveRequest]:
        """Return what release 0.1.0 resolved for this cell, where that still stands."""
        return [
            request
            for request, resolution in self._earlier.items()
            if resolution.rules == FIRST_RULES
            and cell.id in resolution.cells
            and (cell.id, request.target.platform) not in self.lock.renewed
            and self._stands(resolution.answer)
            and self.lock.resolutions.get(request) is resolution
        ]

    def choice(
        self, question: str, cell: Cell, ask: Callable[[], str | Conflict], is_possible: Callable[[str], bool]
    ) -> str | Conflict:
        """A stored version counts only if it `is_possible` as an answer to the question."""
        self.used_choices.add(question)
        stored = self.lock.choices.get(question)
        if isinstance(stored, str) and not is_possible(stored):
            if self._policy is UpdatePolicy.NOTHING:
                raise InconsistentLockError(f"it has {stored} as the choice of {question}")
            stored = None
        if stored is not None and self._stands(stored):
            return stored
        if self._policy is UpdatePolicy.NOTHING:
            raise NotLockedError(f"choice of {question}")
        fresh = self._choices.get((question, *cell.indexes.items()), ask)
        self.lock.choices[question] = stored if stored and self._both_conflict(stored, fresh) else fresh
        return fresh

    def resolution(
        self, request: ResolveRequest, cell: Cell, *, accept: Callable[[Resolution], bool], trusted: Mapping[str, str]
    ) -> Resolution:
        """`accept` may turn down a stored fallback, to have the framework's own index tried again.

        The `trusted` versions are kept wherever they fit, and known limits do not apply between two of them.
        """
        self.used_requests.setdefault(request, set()).add(cell.id)
        stored = self.lock.resolutions.get(request)
        if stored and stored.damage:
            if self._policy is UpdatePolicy.NOTHING:
                raise InconsistentLockError(stored.damage)
            stored = None
        if stored and self._stands(stored.answer) and accept(stored):
            return stored
        if self._policy is UpdatePolicy.NOTHING:
            wanted = ", ".join(request.requires)
            raise NotLockedError(
                f"build from {request.index}, only a substitute" if stored else f"resolution of {wanted}"
            )

        def within_limits(asked: ResolveRequest) -> Pins | Conflict:
            preferred = {**self._preferred(request, cell), **trusted}
            try:
                return resolve_within_limits(asked, lambda one: self._solve(one, cell, preferred), trusted)
            except uv.UnsatisfiableError as error:
                return minimize_conflict(asked, str(error), lambda one: self._solve(one, cell, preferred))

        def ask() -> Resolution:
            try:
                return Resolution((cell.id,), within_limits(request))
            except HostError:
                if not request.may_fall_back:
                    raise
                answer = within_limits(dataclasses.replace(request, index=None))
                if isinstance(answer, Conflict):
                    raise  # the right build may well have no such conflict
                return Resolution((cell.id,), answer, fallback=True)

        fresh = self._resolutions.get((request, *cell.indexes.items()), ask)
        if accept(fresh) and not (stored and self._both_conflict(stored.answer, fresh.answer)):
            self.lock.resolutions[request] = fresh
            self.lock.renewed.add((cell.id, request.target.platform))
        return fresh

    def resolve(self, request: ResolveRequest, cell: Cell) -> Pins | Conflict:
        """Ask the index, without the known limits and without storing the answer."""
        try:
            return self._solve(request, cell, {})
        except uv.UnsatisfiableError as error:
            return minimize_conflict(request, str(error), lambda one: self._solve(one, cell, {}))

    def probe(self, request: ResolveRequest, cell: Cell, *, wheels_only: Sequence[str] = ()) -> Pins:
        """Resolve within the known limits, with any build of the framework, or raise Unsatisfiable."""

        def solve(asked: ResolveRequest) -> Pins:
            try:
                return self._solve(asked, cell, {}, wheels_only)
            except HostError:
                if not asked.may_fall_back:
                    raise
                return self._solve(dataclasses.replace(asked, index=None), cell, {}, wheels_only)

        return resolve_within_limits(request, solve, {})

    def _solve(
        self, request: ResolveRequest, cell: Cell, preferred: Mapping[str, str], wheels_only: Sequence[str] = ()
    ) -> Pins:
        network = self.network(cell)
        own = network.index_url(request.index) if request.index else None
        if own in self._silent_indexes:
            raise self._silent_indexes[own]  # uv would spend its retries on it again for every cell
        # The last try of a search for a version often asks exactly what the cell's resolution then asks.
        key = (request, tuple(preferred.items()), tuple(wheels_only), *cell.indexes.items())
        try:
            return self._solutions.get(
                key, lambda: uv.resolve(request, network, self.cancellation, preferred, wheels_only)
            )
        except HostError as problem:
            if own and own.rpartition("@")[2] in problem.message:
                self._silent_indexes[own] = problem
            raise

    def _stands(self, answer: object) -> bool:
        # A conflict is stored so that --locked can run the other cells. It is asked again when that is allowed.
        if isinstance(answer, Conflict):
            return self._policy is UpdatePolicy.NOTHING
        return self._policy is not UpdatePolicy.EVERYTHING

    def _both_conflict(self, stored: object, fresh: object) -> bool:
        """Then the stored words are kept: uv's may change, and the lock must not."""
        both = isinstance(stored, Conflict) and isinstance(fresh, Conflict)
        return both and self._policy is not UpdatePolicy.EVERYTHING

    def _preferred(self, request: ResolveRequest, cell: Cell) -> dict[str, str]:
        """The cell's earlier pins, or its nearest relative's: the lock changes least, and layers stay shared."""
        if self._policy is UpdatePolicy.EVERYTHING:
            return {}
        best: tuple[bool, int] = (False, 0)
        preferred: dict[str, str] = {}
        for other, resolution in self._earlier.items():
            same_day = (other.target.platform, other.target.as_of) == (
                request.target.platform,
                request.target.as_of,
            )
            shared = {text for text in other.requires if "==" in text} & set(request.requires)
            likeness = (cell.id in resolution.cells, len(shared) + (other.target == request.target))
            if same_day and likeness > best and not isinstance(resolution.answer, Conflict):
                best, preferred = likeness, {pin.name: pin.version for pin in resolution.answer}
        return preferred


def minimize_conflict(request: ResolveRequest, detail: str, resolve: Callable[[ResolveRequest], object]) -> Conflict:
    """Leave out one requirement at a time, and for good where the conflict stays."""
    culprits = (*request.requires, *request.constraints)
    words = set(re.findall(r"[\w.-]+", detail))
    # First all that uv did not mention, at once: a project may have a hundred requirements.
    for candidates in [[text for text in culprits if Requirement(text).name not in words], *([c] for c in culprits)]:
        others = tuple(text for text in culprits if text not in candidates)
        requires = tuple(text for text in request.requires if text in others)
        try:
            if requires and others != culprits:
                constraints = tuple(text for text in request.constraints if text in others)
                resolve(dataclasses.replace(request, requires=requires, constraints=constraints))
        except UnsatisfiableError as error:
            culprits, detail = others, str(error)
        except BuildError:
            continue  # unpinned, some other release could not be read: that says nothing of the conflict
    return Conflict(culprits, detail)


def make_conflict_error(conflict: Conflict, cell: Cell, target: Target, origins: Mapping[str, str]) -> BuildError:
    """`origins` says where the code under test states each of its requirements."""
    culprits = conflict.culprits
    terms = join_names(
        f"{text} ({origins[text]})" if text in origins else _describe_requirement(Requirement(text), cell)
        for text in culprits
    )
    capped = [name for text in culprits if text in origins and (name := Requirement(text).name) in cell.packages]
    waiver = f'set ignore-bounds = ["{capped[0]}"], ' if capped else ""
    if len(conflict.culprits) == 1:
        summary = f"{terms} cannot be installed on {target}; check the name and version, or exclude this cell"
    else:
        summary = f"{terms} cannot be installed together on {target}; change one, {waiver}or exclude this cell"
    return BuildError("conflict", f"{summary}\n{conflict.detail}")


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

"""Answers a question from the lock where it can, and from the index where it must."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING

from dlc_matrix.errors import CellError, HostError
from dlc_matrix.host.network import Network
from dlc_matrix.locking import uv
from dlc_matrix.locking.conflicts import narrow
from dlc_matrix.locking.limits import resolve_within_limits
from dlc_matrix.locking.lockfile import FIRST_RULES, Lock, Resolution
from dlc_matrix.locking.model import Conflict, Inputs, Pins
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.util.concurrency import Cancellation, Once

if TYPE_CHECKING:
    from dlc_matrix.locking.releases import Listing


class Asking(Enum):
    NOTHING = auto()
    WHAT_IS_MISSING = auto()
    EVERYTHING = auto()


class NotLocked(CellError):
    def __init__(self, question: str) -> None:
        super().__init__("not-locked", f"it has no {question}")


class Contradicted(NotLocked):
    """The lock has an answer, but not one that could have been given."""

    def __init__(self, message: str) -> None:
        CellError.__init__(self, "not-locked", message)


class Answers:
    """Safe to share between threads. Each question is put to the index at most once."""

    def __init__(self, lock: Lock, asking: Asking, network: Callable[[], Network], cancellation: Cancellation) -> None:
        self.lock = lock
        self.cancellation = cancellation
        # What was needed, so that the rest can be pruned from the lock.
        self.questions: set[str] = set()
        self.users: dict[Inputs, set[str]] = {}
        self._asking = asking
        self._network = network
        self._earlier = dict(lock.resolutions)
        self._choices: Once[str | Conflict] = Once()
        self._resolutions: Once[Resolution] = Once()
        self._solutions: Once[Pins] = Once()
        self._listings: Once[Listing] = Once()
        self._silent_indexes: dict[str, HostError] = {}

    def network(self, cell: Cell) -> Network:
        return self._network().with_indexes(cell.indexes)

    def listing(self, name: str, cell: Cell, index: str | None = None) -> "Listing":
        from dlc_matrix.locking.releases import Listing  # slow to import

        key = (name, index, *cell.indexes.items())
        return self._listings.get(key, lambda: Listing(name, self.network(cell), index))

    def stored_choice(self, question: str) -> str | Conflict | None:
        """Return the lock's answer if it still stands, without marking it as used."""
        stored = self.lock.choices.get(question)
        return stored if self._stands(stored) else None

    def record_obstacles(self, question: str, requirements: tuple[str, ...]) -> None:
        if requirements:
            self.lock.obstacles[question] = requirements
        else:
            self.lock.obstacles.pop(question, None)

    def first_rules_inputs(self, cell: Cell) -> list[Inputs]:
        """Return what release 0.1.0 resolved for this cell, where that still stands."""
        return [
            inputs
            for inputs, resolution in self._earlier.items()
            if resolution.rules == FIRST_RULES
            and cell.id in resolution.cells
            and (cell.id, inputs.target.platform) not in self.lock.renewed
            and self._stands(resolution.answer)
            and self.lock.resolutions.get(inputs) is resolution
        ]

    def choice(
        self, question: str, cell: Cell, ask: Callable[[], str | Conflict], is_possible: Callable[[str], bool]
    ) -> str | Conflict:
        """A stored version counts only if it `is_possible` as an answer to the question."""
        self.questions.add(question)
        stored = self.lock.choices.get(question)
        if isinstance(stored, str) and not is_possible(stored):
            if self._asking is Asking.NOTHING:
                raise Contradicted(f"it has {stored} as the choice of {question}")
            stored = None
        if stored is not None and self._stands(stored):
            return stored
        if self._asking is Asking.NOTHING:
            raise NotLocked(f"choice of {question}")
        fresh = self._choices.get((question, *cell.indexes.items()), ask)
        self.lock.choices[question] = stored if stored and self._both_conflict(stored, fresh) else fresh
        return fresh

    def resolution(
        self, inputs: Inputs, cell: Cell, *, accept: Callable[[Resolution], bool], trusted: Mapping[str, str]
    ) -> Resolution:
        """`accept` may turn down a stored fallback, to have the framework's own index tried again.

        The `trusted` versions are kept wherever they fit, and known limits do not apply between two of them.
        """
        self.users.setdefault(inputs, set()).add(cell.id)
        stored = self.lock.resolutions.get(inputs)
        if stored and stored.damage:
            if self._asking is Asking.NOTHING:
                raise Contradicted(stored.damage)
            stored = None
        if stored and self._stands(stored.answer) and accept(stored):
            return stored
        if self._asking is Asking.NOTHING:
            wanted = ", ".join(inputs.requires)
            raise NotLocked(f"build from {inputs.index}, only a substitute" if stored else f"resolution of {wanted}")

        def within_limits(asked: Inputs) -> Pins | Conflict:
            preferred = {**self._preferred(inputs, cell), **trusted}
            try:
                return resolve_within_limits(asked, lambda one: self._solve(one, cell, preferred), trusted)
            except uv.Unsatisfiable as error:
                return narrow(asked, str(error), lambda one: self._solve(one, cell, preferred))

        def ask() -> Resolution:
            try:
                return Resolution((cell.id,), within_limits(inputs))
            except HostError:
                if not inputs.may_fall_back:
                    raise
                answer = within_limits(dataclasses.replace(inputs, index=None))
                if isinstance(answer, Conflict):
                    raise  # the right build may well have no such conflict
                return Resolution((cell.id,), answer, fallback=True)

        fresh = self._resolutions.get((inputs, *cell.indexes.items()), ask)
        if accept(fresh) and not (stored and self._both_conflict(stored.answer, fresh.answer)):
            self.lock.resolutions[inputs] = fresh
            self.lock.renewed.add((cell.id, inputs.target.platform))
        return fresh

    def resolve(self, inputs: Inputs, cell: Cell) -> Pins | Conflict:
        """Ask the index, without the known limits and without storing the answer."""
        try:
            return self._solve(inputs, cell, {})
        except uv.Unsatisfiable as error:
            return narrow(inputs, str(error), lambda one: self._solve(one, cell, {}))

    def probe(self, inputs: Inputs, cell: Cell, *, wheels_only: Sequence[str] = ()) -> Pins:
        """Resolve within the known limits, with any build of the framework, or raise Unsatisfiable."""

        def solve(asked: Inputs) -> Pins:
            try:
                return self._solve(asked, cell, {}, wheels_only)
            except HostError:
                if not asked.may_fall_back:
                    raise
                return self._solve(dataclasses.replace(asked, index=None), cell, {}, wheels_only)

        return resolve_within_limits(inputs, solve, {})

    def _solve(self, inputs: Inputs, cell: Cell, preferred: Mapping[str, str], wheels_only: Sequence[str] = ()) -> Pins:
        network = self.network(cell)
        own = network.address_of(inputs.index) if inputs.index else None
        if own in self._silent_indexes:
            raise self._silent_indexes[own]  # uv would spend its retries on it again for every cell
        # The last try of a search for a version often asks exactly what the cell's resolution then asks.
        key = (inputs, tuple(preferred.items()), tuple(wheels_only), *cell.indexes.items())
        try:
            return self._solutions.get(
                key, lambda: uv.resolve(inputs, network, self.cancellation, preferred, wheels_only)
            )
        except HostError as problem:
            if own and own.rpartition("@")[2] in problem.message:
                self._silent_indexes[own] = problem
            raise

    def _stands(self, answer: object) -> bool:
        # A conflict is stored so that --locked can run the other cells. It is asked again when that is allowed.
        if isinstance(answer, Conflict):
            return self._asking is Asking.NOTHING
        return self._asking is not Asking.EVERYTHING

    def _both_conflict(self, stored: object, fresh: object) -> bool:
        """Then the stored words are kept: uv's may change, and the lock must not."""
        both = isinstance(stored, Conflict) and isinstance(fresh, Conflict)
        return both and self._asking is not Asking.EVERYTHING

    def _preferred(self, inputs: Inputs, cell: Cell) -> dict[str, str]:
        """The cell's earlier pins, or its nearest relative's: the lock changes least, and layers stay shared."""
        if self._asking is Asking.EVERYTHING:
            return {}
        best: tuple[bool, int] = (False, 0)
        preferred: dict[str, str] = {}
        for other, resolution in self._earlier.items():
            same_day = (other.target.platform, other.target.as_of) == (
                inputs.target.platform,
                inputs.target.as_of,
            )
            shared = {text for text in other.requires if "==" in text} & set(inputs.requires)
            likeness = (cell.id in resolution.cells, len(shared) + (other.target == inputs.target))
            if same_day and likeness > best and not isinstance(resolution.answer, Conflict):
                best, preferred = likeness, {pin.name: pin.version for pin in resolution.answer}
        return preferred

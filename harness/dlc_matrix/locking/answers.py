"""Answers a question from the lock where it can, and from the index where it must."""

import dataclasses
from collections.abc import Callable
from enum import Enum, auto

from dlc_matrix.errors import CellProblem, HostProblem
from dlc_matrix.host.network import Network
from dlc_matrix.locking import uv
from dlc_matrix.locking.conflicts import narrow
from dlc_matrix.locking.lockfile import Lock, Resolution
from dlc_matrix.locking.model import Conflict, Inputs, Pins
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.support.cancellation import Cancellation
from dlc_matrix.support.once import Once


class Asking(Enum):
    NOTHING = auto()
    WHAT_IS_MISSING = auto()
    EVERYTHING = auto()


class NotLocked(CellProblem):
    def __init__(self, question: str) -> None:
        super().__init__("not-locked", f"it has no {question}")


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
        self._silent_indexes: dict[str, HostProblem] = {}

    def network(self, cell: Cell) -> Network:
        return self._network().with_indexes(cell.indexes)

    def choice(self, question: str, cell: Cell, ask: Callable[[], str | Conflict]) -> str | Conflict:
        self.questions.add(question)
        stored = self.lock.choices.get(question)
        if stored is not None and self._stands(stored):
            return stored
        if self._asking is Asking.NOTHING:
            raise NotLocked(f"choice of {question}")
        fresh = self._choices.get((question, *cell.indexes.items()), ask)
        self.lock.choices[question] = stored if stored and self._both_conflict(stored, fresh) else fresh
        return fresh

    def resolution(self, inputs: Inputs, cell: Cell, *, accept: Callable[[Resolution], bool]) -> Resolution:
        """`accept` may turn down a stored fallback, to have the framework's own index tried again."""
        self.users.setdefault(inputs, set()).add(cell.id)
        stored = self.lock.resolutions.get(inputs)
        if stored and self._stands(stored.answer) and accept(stored):
            return stored
        if self._asking is Asking.NOTHING:
            wanted = ", ".join(inputs.requires)
            raise NotLocked(f"build from {inputs.index}, only a substitute" if stored else f"resolution of {wanted}")

        def ask() -> Resolution:
            preferred = self._preferred(inputs, cell)
            try:
                return Resolution((cell.id,), self.resolve(inputs, cell, preferred))
            except HostProblem:
                if not inputs.may_fall_back:
                    raise
                answer = self.resolve(dataclasses.replace(inputs, index=None), cell, preferred)
                if isinstance(answer, Conflict):
                    raise  # the right build may well have no such conflict
                return Resolution((cell.id,), answer, fallback=True)

        fresh = self._resolutions.get((inputs, *cell.indexes.items()), ask)
        if accept(fresh) and not (stored and self._both_conflict(stored.answer, fresh.answer)):
            self.lock.resolutions[inputs] = fresh
        return fresh

    def resolve(self, inputs: Inputs, cell: Cell, preferred: dict[str, str]) -> Pins | Conflict:
        network = self.network(cell)
        own = network.address_of(inputs.index) if inputs.index else None
        if own in self._silent_indexes:
            raise self._silent_indexes[own]  # uv would spend its retries on it again for every cell

        def attempt(asked: Inputs) -> Pins:
            return uv.resolve(asked, network, self.cancellation, preferred)

        try:
            return attempt(inputs)
        except uv.Unsatisfiable as error:
            return narrow(inputs, str(error), attempt)
        except HostProblem as problem:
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

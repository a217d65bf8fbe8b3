"""What the interpreter computes with. Constants and containers are Python's own; everything else is described here."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from dlc_matrix.symbols.model import Doubt, Finding, State
from dlc_matrix.symbols.source import FunctionNode, Source


class Opaque:
    """A value that only running the code would give. In a container, it stands for any number of such values."""


UNKNOWN = Opaque()
ALL_NAMES = Opaque()  # The items of `dir()`.


class RaisedError(Exception):
    """The interpreted code raises an exception of this class."""

    def __init__(self, kind: str) -> None:
        self.kind = kind


class TooComplexError(Exception):
    """The interpreter has used up its steps."""


@dataclass(frozen=True)
class Lookup:
    finding: Finding
    # Finding out what a name refers to may need further files, so it is put off.
    load: Callable[[], object] = lambda: UNKNOWN

    @property
    def state(self) -> State:
        return self.finding.state

    @property
    def found(self) -> bool:
        return self.state is State.PRESENT


ABSENT = Lookup(Finding(State.ABSENT))


def present(load: Callable[[], object] = lambda: UNKNOWN, *, from_stub: bool = False) -> Lookup:
    return Lookup(Finding(State.PRESENT, from_stub=from_stub), load)


def unlisted(doubt: Doubt, reason: str, *, from_stub: bool = False) -> Lookup:
    return Lookup(Finding(State.UNLISTED, reason, frozenset({doubt}), from_stub))


def unknown(reason: str) -> Lookup:
    return Lookup(Finding(State.UNKNOWN, reason))


def first_found(lookups: Iterable[Lookup]) -> Lookup:
    """Return the first lookup that found the name, or else the one that is least sure of its absence."""
    order = [State.ABSENT, State.UNLISTED, State.UNKNOWN]
    misses = []
    for lookup in lookups:
        if lookup.found:
            return lookup
        misses.append(lookup.finding)
    least_sure = max(misses, key=lambda miss: order.index(miss.state), default=ABSENT.finding)
    doubts = frozenset(doubt for miss in misses for doubt in miss.doubts)
    return Lookup(replace(least_sure, doubts=doubts, skimmed=any(miss.skimmed for miss in misses)))


class Module(ABC):
    """A module of the release that is being read."""

    name: str
    is_stub: bool

    @property
    @abstractmethod
    def source(self) -> Source: ...

    @abstractmethod
    def get_attribute(self, name: str) -> Lookup:
        """Look a name up as `from module import name` does."""

    @abstractmethod
    def get_global(self, name: str, line: int | None = None) -> Lookup:
        """Look a name up as the module's own code does: at that line of its top level, or else in a function."""

    @abstractmethod
    def find_member(self, cls: "Class", name: str) -> Lookup: ...

    @abstractmethod
    def find_submodule(self, name: str) -> "Module | None": ...

    @abstractmethod
    def import_module(self, name: str) -> "Module | Foreign | Opaque":
        """Import an absolute or relative name. Raises RaisedError if the release should have it and does not."""

    @abstractmethod
    def follow(self, value: "Foreign") -> object:
        """Return a dependency's own definition of this value, or UNKNOWN."""

    @abstractmethod
    def count_step(self) -> None:
        """Raises TooComplexError after too many steps."""


@dataclass(frozen=True)
class Foreign:
    """A built-in name, or something from the standard library or another package."""

    name: str


@dataclass(eq=False)
class Namespace:
    """The result of `globals()`."""

    module: Module
    written: dict[object, object]


@dataclass(eq=False)
class Scope:
    module: Module
    parent: "Scope | None" = None
    variables: dict[str, object] = field(default_factory=dict)


@dataclass(eq=False)
class Function:
    node: FunctionNode
    scope: Scope
    # For a method: the class that defines it, and the class through which it was reached.
    owner: "Class | None" = None
    receiver: "Class | None" = None

    @property
    def name(self) -> str:
        return f"{self.owner.name if self.owner else self.scope.module.name}.{self.node.name}"

    def expand(self) -> FunctionNode:
        return self.scope.module.source.expand(self.node)


@dataclass(frozen=True)
class Overloads:
    functions: tuple[Function, ...]


@dataclass(eq=False)
class Class:
    node: ast.ClassDef
    scope: Scope

    @property
    def name(self) -> str:
        return f"{self.scope.module.name}.{self.node.name}"


@dataclass(frozen=True)
class Instance:
    of: Class


def combine_overloads(values: list[object]) -> object:
    """Return what a name refers to after these definitions. A stub has only overloads, and each of them counts."""
    functions = tuple(value for value in values if isinstance(value, Function))
    decorators = functions[-1].node.decorator_list if functions else []
    if values[-1] in functions and any("overload" in ast.unparse(decorator) for decorator in decorators):
        return Overloads(functions)
    return values[-1]

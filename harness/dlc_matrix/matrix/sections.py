"""A matrix file, checked and normalised but not yet multiplied out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dlc_matrix.matrix.conditions import Condition
from dlc_matrix.matrix.document import Document
from dlc_matrix.matrix.long_form import Options
from dlc_matrix.matrix.positions import KeyPath


@dataclass(frozen=True)
class AxisValues:
    values: Mapping[str, Options]
    named: bool  # whether it is part of the id
    path: KeyPath


@dataclass
class Section:
    """The axes and settings of [defaults], a table, an entry of `one-of` or an override."""

    axes: dict[str, AxisValues] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    extensions: dict[str, tuple[object, ...]] = field(default_factory=dict)
    name: str | None = None  # Only an entry of `one-of` has one.

    @property
    def indexes(self) -> dict[str, str]:
        """The package indexes that this section itself sets."""
        return dict(self.settings.get("indexes", {}))


@dataclass(frozen=True)
class Table:
    name: str | None
    default: bool
    section: Section
    one_of: tuple[Section, ...]
    excludes: tuple[Condition, ...]
    path: KeyPath


@dataclass(frozen=True)
class Override:
    when: Condition
    section: Section


@dataclass(frozen=True)
class Matrix:
    document: Document
    defaults: Section
    tables: tuple[Table, ...]
    overrides: tuple[Override, ...]

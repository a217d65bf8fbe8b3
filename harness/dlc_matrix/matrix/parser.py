"""Parses a matrix file into sections. It continues after an error, so that all errors are reported together."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from dlc_matrix.matrix import values
from dlc_matrix.matrix.axes import AXES, AXIS_GROUPS, IMAGE_AXES, get_group_axis, is_package, parse_axis_item
from dlc_matrix.matrix.conditions import TABLE_NAME, Condition, parse_pattern
from dlc_matrix.matrix.document import Document, InvalidValueError, KeyPath
from dlc_matrix.matrix.keys import ListKey, find_verbatim_tables
from dlc_matrix.matrix.settings import INDEXES, SETTINGS
from dlc_matrix.matrix.versions import PackageOptions
from dlc_matrix.util.text import find_nearest, suggest_choice


@dataclass(frozen=True)
class AxisValues:
    """The values that one section gives to an axis."""

    values: Mapping[str, PackageOptions]
    named: bool  # Whether the axis is part of the cells' ids.
    path: KeyPath


@dataclass
class Section:
    """The axes and settings of [defaults], a table, an entry of `one-of` or an override."""

    axes: dict[str, AxisValues] = field(default_factory=dict)
    # The parsed value of each setting, and the items of each `extend-` list, by the setting's key.
    settings: dict[str, Any] = field(default_factory=dict)
    extensions: dict[str, tuple[object, ...]] = field(default_factory=dict)
    name: str | None = None  # Only an entry of `one-of` has one.

    @property
    def indexes(self) -> dict[str, str]:
        """The package indexes that this section itself sets."""
        return dict(self.settings.get("indexes", {}))


@dataclass(frozen=True)
class Table:
    """One [[matrix]] table."""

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
    """A matrix file that has been checked and normalised, but not yet expanded into cells."""

    document: Document
    defaults: Section
    tables: tuple[Table, ...]
    overrides: tuple[Override, ...]


_SECTIONS = ("defaults", "matrix", "override")
_SECTION_KEYS = {**AXES, **AXIS_GROUPS, **SETTINGS}
_EXTEND_KEYS = {f"extend-{name}": name for name, key in SETTINGS.items() if isinstance(key, ListKey)}
_TABLE_KEYS = ("name", "default", "one-of", "exclude")
_parse_name = values.pattern_parser(
    r"[A-Za-z0-9]([\w.-]{0,38}\w)?", "a name of up to 40 letters, digits, dots, dashes and underscores"
)


def parse_matrix(name: str, content: bytes) -> Matrix:
    """Parse a matrix file. Invalid values are skipped, and their errors are recorded on the result's `document`."""
    return _Parser(Document(name, content, verbatim=set(find_verbatim_tables(_SECTION_KEYS)))).parse()


class _Parser:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._packages: set[str] = set()
        self._indexes_named: dict[KeyPath, str] = {}
        self._indexes_used: dict[KeyPath, str] = {}

    def parse(self) -> Matrix:
        top = self._document.values
        for key in top.keys() - _SECTIONS:
            misplaced = key in _SECTION_KEYS
            fix = "put it under [defaults] or [[matrix]]" if misplaced else suggest_choice(key, _SECTIONS)
            self._document.add_error((key,), f"unknown at the top of the file; {fix}")
        if not top.get("matrix"):
            self._document.add_error(
                ("matrix",), 'there is no table; add [[matrix]] and an axis, as in python = "3.12"'
            )
        defaults = Section()
        with self._document.collect_errors(("defaults",)):
            defaults = self._parse_section(values.parse_table(top.get("defaults", {}), "[defaults]"), ("defaults",))
        tables = [
            (path, raw, self._parse_section(raw, path, _TABLE_KEYS)) for path, raw in self._list_tables(top, "matrix")
        ]
        overrides = [
            (path, raw, self._parse_section(raw, path, ("when",))) for path, raw in self._list_tables(top, "override")
        ]
        one_ofs = [self._parse_one_of(raw, path, section) for path, raw, section in tables]
        self._check_indexes()
        # Conditions are parsed last, because they may refer to a package from any section.
        return Matrix(
            self._document,
            defaults,
            tuple(self._parse_table(*table, one_of) for table, one_of in zip(tables, one_ofs, strict=True)),
            tuple(self._parse_override(*override) for override in overrides),
        )

    def _check_indexes(self) -> None:
        """Check that every index in `indexes` is used, and that every index that a package uses is defined."""
        named, used = self._indexes_named, self._indexes_used
        for path, name in named.items():
            if name not in (*INDEXES, *used.values()):
                choices = suggest_choice(name, [*INDEXES, *used.values()])
                self._document.add_error(path, f'no package has index = "{name}"; {choices}')
        for path, name in used.items():
            if name not in ("pytorch", *named.values()):
                self._document.add_error(path, f'there is no index "{name}"; add indexes = {{ {name} = "https://…" }}')

    def _list_tables(self, raw: dict[str, Any], key: str, path: KeyPath = ()) -> list[tuple[KeyPath, dict[str, Any]]]:
        example = '{ torch = "2.8.0" }' if path else f"[[{key}]]"
        return self._document.parse_items(
            raw.get(key, []), (*path, key), lambda item: values.parse_table(item, example)
        )

    def _parse_table(self, path: KeyPath, raw: dict[str, Any], section: Section, one_of: list[Section]) -> Table:
        name, default = self._parse_table_name(raw, path), True
        with self._document.collect_errors((*path, "default")):
            default = values.parse_boolean(raw.get("default", True))
        excludes = [
            self._parse_condition(entry, item_path) for item_path, entry in self._list_tables(raw, "exclude", path)
        ]
        return Table(name, default, section, tuple(one_of), tuple(excludes), path)

    def _parse_table_name(self, raw: dict[str, Any], path: KeyPath) -> str | None:
        with self._document.collect_errors((*path, "name")):
            if "name" in raw:
                return _parse_name(raw["name"])
        return None

    def _parse_one_of(self, raw: dict[str, Any], path: KeyPath, table: Section) -> list[Section]:
        if raw.get("one-of") == []:
            self._document.add_error((*path, "one-of"), "an empty list leaves no cells; add an entry or remove it")
        entries = [
            dataclasses.replace(
                self._parse_section(entry, item_path, ("name",)), name=self._parse_table_name(entry, item_path)
            )
            for item_path, entry in self._list_tables(raw, "one-of", path)
        ]
        for entry in entries:
            for axis in entry.axes.keys() & table.axes.keys():
                # A single platform acts like a setting, so an entry may change it.
                if axis != "platform" or table.axes[axis].named:
                    self._document.add_error(entry.axes[axis].path, "the table sets it too; keep one of the two")
        return entries

    def _parse_override(self, path: KeyPath, raw: dict[str, Any], section: Section) -> Override:
        for name, axis in section.axes.items():
            if name in IMAGE_AXES:
                self._document.add_error(axis.path, "an override cannot change this axis; use a [[matrix]] table")
            elif len(axis.values) > 1 or any(options.pick for options in axis.values.values()):
                self._document.add_error(
                    axis.path, "an override can set only one value; put a list in a [[matrix]] table"
                )
        when = Condition({}, (*path, "when"))
        with self._document.collect_errors(when.path):
            if "when" not in raw:
                raise InvalidValueError('missing; say which cells to change, as in when = { python = "<3.9" }')
            when = self._parse_condition(values.parse_table(raw["when"], '{ python = "<3.9" }'), when.path)
        return Override(when, section)

    def _parse_section(self, raw: dict[str, Any], path: KeyPath, own_keys: Collection[str] = ()) -> Section:
        section = Section()
        for key, value in raw.items():
            if key not in own_keys:
                with self._document.collect_errors((*path, key)):
                    self._parse_key(section, key, value, (*path, key), own_keys)
        return section

    def _parse_key(self, section: Section, key: str, value: object, path: KeyPath, own_keys: Collection[str]) -> None:
        if key in AXES:
            self._parse_axis(section, key, value, path, named=key != "platform" or isinstance(value, list))
        elif key in AXIS_GROUPS:
            for axis, item, item_path in self._list_group_axes(key, value, path):
                # The entries of `one-of` differ in these keys, so the keys must be part of the ids.
                self._parse_axis(section, axis, item, item_path, named=isinstance(item, list) or "one-of" in path)
        elif key in SETTINGS:
            if key == "indexes":
                self._note_index_names(value, path)
            section.settings[key] = SETTINGS[key].read(value, path, self._document)
        elif key in _EXTEND_KEYS:
            extended = _EXTEND_KEYS[key]
            section.extensions[extended] = SETTINGS[extended].read(value, path, self._document)
        else:
            raise _unknown_key_error(key, own_keys)

    def _note_index_names(self, raw: object, path: KeyPath) -> None:
        """Remember the names for `_check_indexes`, including those whose URL is invalid."""
        if isinstance(raw, dict):
            for name in raw:
                with contextlib.suppress(InvalidValueError):
                    self._indexes_named[*path, name] = values.parse_index_name(name)

    def _list_group_axes(self, group: str, raw: object, path: KeyPath) -> Iterator[tuple[str, object, KeyPath]]:
        example = '{ accelerate = "latest" }' if group == "packages" else '{ NAME = "value" }'
        for key, value in values.parse_table(raw, example).items():
            with self._document.collect_errors((*path, key)):
                yield get_group_axis(group, key), value, (*path, key)

    def _parse_axis(self, section: Section, axis: str, raw: object, path: KeyPath, *, named: bool) -> None:
        if is_package(axis):
            self._packages.add(axis)
        if raw == []:
            self._document.add_error(path, "an empty list leaves no cells; give a value or remove the key")
        if axis in section.axes:
            self._document.add_error(path, f"{axis} is already set here; keep one of the two")
        items = self._document.parse_items(raw, path, lambda item: parse_axis_item(axis, item))
        found: dict[str, PackageOptions] = {}
        for item_path, expanded in items:
            for value, options in expanded:
                if found.setdefault(value, options) != options:
                    self._document.add_error(
                        item_path, f'"{value}" is listed twice with different options; use two named tables'
                    )
                if options.index and not options.address:
                    self._indexes_used[item_path] = options.index
        if found:
            varies = len(found) > 1 or any(options.pick for options in found.values())
            section.axes[axis] = AxisValues(found, named or varies, path)

    def _parse_condition(self, raw: dict[str, Any], path: KeyPath) -> Condition:
        if not raw:
            self._document.add_error(path, 'this would match every cell; name an axis, as in { python = "3.9" }')
        patterns = {}
        for key, value in raw.items():
            with self._document.collect_errors((*path, key)):
                for axis, item, item_path in self._list_condition_axes(key, value, (*path, key)):
                    patterns[axis] = self._parse_patterns(axis, item, item_path)
        return Condition(patterns, path)

    def _list_condition_axes(self, key: str, value: object, path: KeyPath) -> list[tuple[str, object, KeyPath]]:
        if key in AXIS_GROUPS:
            return list(self._list_group_axes(key, value, path))
        known = [*AXES, TABLE_NAME, *sorted(self._packages - AXES.keys())]
        if key not in known:
            raise InvalidValueError(f"not an axis of this matrix; {suggest_choice(key, [*known, *AXIS_GROUPS])}")
        return [(key, value, path)]

    def _parse_patterns(self, axis: str, raw: object, path: KeyPath) -> tuple[str, ...]:
        return tuple(
            found for _, found in self._document.parse_items(raw, path, lambda item: parse_pattern(axis, item))
        )


def _unknown_key_error(key: str, own_keys: Collection[str]) -> InvalidValueError:
    if key in (*_TABLE_KEYS, "when"):
        return InvalidValueError(
            f"it belongs in {'an [[override]]' if key == 'when' else 'a [[matrix]] table'}; move it there"
        )
    choices = [*_SECTION_KEYS, *own_keys, *_EXTEND_KEYS]
    if match := find_nearest(key, choices):
        return InvalidValueError(f'unknown key; did you mean "{match}"?')
    return InvalidValueError(
        f'unknown key; a package goes in packages = {{ {key} = "…" }}, '
        f'and the nearest key is "{find_nearest(key, choices, cutoff=0)}"'
    )

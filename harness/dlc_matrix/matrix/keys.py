"""The kinds of matrix key.

A key object holds everything about one key: how its value is parsed, how it merges with an inherited value, its JSON
Schema and its help text. The parser, the schema and the reference manual are all derived from these objects.
Axes are declared in `axes.py` and settings in `settings.py`.
"""

import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from dlc_matrix.matrix import values
from dlc_matrix.matrix.document import Document, InvalidValueError, KeyPath
from dlc_matrix.util.text import suggest_choice

T = TypeVar("T")
Schema = dict[str, Any]

STRING: Schema = {"type": "string"}
SCALAR: Schema = {"type": ["string", "number"]}
SCALAR_OR_BOOLEAN: Schema = {"type": ["string", "number", "boolean"]}
BOOLEAN: Schema = {"type": "boolean"}


def enum_schema(*choices: str) -> Schema:
    return {"enum": list(choices)}


def list_schema(item: Schema) -> Schema:
    """Return the schema of a list. A single item may be written without the brackets."""
    return {"anyOf": [item, {"type": "array", "items": item}]}


def mapping_schema(value: Schema) -> Schema:
    """Return the schema of a table whose keys the user chooses."""
    return {"type": "object", "additionalProperties": value}


def table_schema(properties: Mapping[str, Schema], required: Collection[str] = ()) -> Schema:
    """Return the schema of a table that has only these keys."""
    schema = {"type": "object", "properties": dict(properties), "additionalProperties": False}
    if required:
        schema["required"] = list(required)
    return schema


def schema_reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Key:
    # What the key does, as complete sentences in Markdown. Links are relative to docs/.
    help: str
    # The default as the manual shows it. For a setting, it is taken from the field's default if that is a plain value.
    default_help: str = ""
    # The schema of one value. For a list, a mapping or an axis, it is the schema of one item.
    schema: Schema = field(default_factory=lambda: SCALAR)
    # The generated table of the manual that lists the key.
    manual_table: str = "settings"
    # Whether the value is a table of the user's own names, which must not be normalised like the names of keys.
    verbatim: bool = False

    def json_schema(self) -> Schema:
        return self.schema


@dataclass(frozen=True, eq=False)
class AxisKey(Key):
    """A key that may be given a list of values, each of which makes its own cells."""

    parse: Callable[[object], str]
    manual_table: str = field(default="axes", kw_only=True)

    def json_schema(self) -> Schema:
        return list_schema(self.schema)


class SettingKey(Key, ABC):
    """A key that fills one field of a dataclass, such as `Settings`."""

    @abstractmethod
    def read(self, raw: object, path: KeyPath, document: Document) -> Any:
        """Parse the TOML value at `path`. An error in just one of its items is added to the document instead."""

    def merge(self, inherited: Any, value: Any) -> Any:
        """Combine a value from `read` with the value that the section inherits. By default it replaces that value."""
        return value


@dataclass(frozen=True, eq=False)
class ValueKey(SettingKey):
    """A setting with one value."""

    parse: Callable[[object], object]

    def read(self, raw: object, path: KeyPath, document: Document) -> object:
        return self.parse(raw)


@dataclass(frozen=True, eq=False)
class ListKey(SettingKey):
    """A setting with a list of values. It also has an `extend-` form, which appends to the inherited list."""

    parse_item: Callable[[object], object]
    # Whether a single string is split into items, as a shell would split it.
    shell_split: bool = False

    def read(self, raw: object, path: KeyPath, document: Document) -> tuple[object, ...]:
        if self.shell_split and isinstance(raw, str):
            raw = values.split_arguments(raw)
        return tuple(item for _, item in document.parse_items(raw, path, self.parse_item))

    def json_schema(self) -> Schema:
        return list_schema(self.schema)


@dataclass(frozen=True, eq=False)
class MappingKey(SettingKey):
    """A setting that maps the user's own names to values. It is merged name by name."""

    check_name: Callable[[object], object]
    parse_value: Callable[[object], object]
    example: str

    def read(self, raw: object, path: KeyPath, document: Document) -> dict[str, object]:
        parsed = {}
        for name, value in values.parse_table(raw, self.example).items():
            with document.collect_errors((*path, name)):
                self.check_name(name)
                parsed[name] = self.parse_value(value)
        return parsed

    def merge(self, inherited: Any, value: Any) -> Any:
        return {**inherited, **value}

    def json_schema(self) -> Schema:
        return mapping_schema(self.schema)


@dataclass(frozen=True, eq=False)
class TableKey(SettingKey):
    """A table of further settings, such as a runtime's, which the fields of a dataclass declare."""

    settings_class: type
    example: str

    @property
    def keys(self) -> dict[str, SettingKey]:
        return declared_keys(self.settings_class)

    def read(self, raw: object, path: KeyPath, document: Document) -> dict[str, object]:
        parsed = {}
        for name, value in values.parse_table(raw, self.example).items():
            with document.collect_errors((*path, name)):
                if name not in self.keys:
                    raise InvalidValueError(f"unknown key; {suggest_choice(name, self.keys)}")
                parsed[name] = self.keys[name].read(value, (*path, name), document)
        return parsed

    def merge(self, inherited: Any, value: Any) -> Any:
        return merge_settings(inherited, value)


@cache
def declared_keys(settings_class: type) -> dict[str, SettingKey]:
    """Return the keys that a dataclass declares as `field_name: Annotated[type, SomeKey(...)]`, by their TOML names."""
    keys = {}
    for declared in dataclasses.fields(settings_class):
        for key in getattr(declared.type, "__metadata__", ()):
            if not key.default_help and isinstance(declared.default, str | int | float):
                key = dataclasses.replace(key, default_help=f"`{json.dumps(declared.default)}`")
            keys[key_name(declared.name)] = key
    return keys


def merge_settings(settings: T, parsed: Mapping[str, object]) -> T:
    """Return a copy of the dataclass `settings`, with each parsed value merged in by its key's rule."""
    settings_class: type = type(settings)
    keys = declared_keys(settings_class)
    changes = {
        field_name(name): keys[name].merge(getattr(settings, field_name(name)), value) for name, value in parsed.items()
    }
    return dataclasses.replace(settings, **changes)  # type: ignore[type-var]


def find_verbatim_tables(keys: Mapping[str, Key]) -> Iterator[str]:
    """Yield the names of the keys, at any depth, that are declared as `verbatim`."""
    for name, key in keys.items():
        if key.verbatim:
            yield name
        if isinstance(key, TableKey):
            yield from find_verbatim_tables(key.keys)


def field_name(key: str) -> str:
    return key.replace("-", "_")


def key_name(field: str) -> str:
    return field.replace("_", "-")

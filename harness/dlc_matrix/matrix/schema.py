"""Builds the JSON Schema of matrix.toml, for editors. The parser rejects some files that the schema accepts."""

import re

from dlc_matrix.matrix.axes import AXES, AXIS_GROUPS, is_package
from dlc_matrix.matrix.keys import (
    BOOLEAN,
    SCALAR,
    STRING,
    Key,
    ListKey,
    Schema,
    TableKey,
    enum_schema,
    list_schema,
    schema_reference,
    table_schema,
)
from dlc_matrix.matrix.settings import SETTINGS
from dlc_matrix.matrix.versions import PICKS


def build_schema() -> Schema:
    keys = _section_keys()
    section = {name: schema_reference(name) for name in keys}
    condition = {
        "type": "object",
        "minProperties": 1,
        "description": "The axes to match. Each has a value, a range or a list.",
    }
    entry = {"name": {**STRING, "description": "The name is part of the cells' ids, and you can select cells by it."}}
    table = {
        "name": {**STRING, "description": "The name starts the cells' ids, and you can select cells by it."},
        "default": {**BOOLEAN, "description": "If this is false, the table runs only when it is named or with --all."},
        "one-of": {
            **list_schema(table_schema(entry | section)),
            "description": "Entries whose values belong together. Each entry is combined with the table's other axes.",
        },
        "exclude": list_schema(condition),
    }
    top_level = {
        "defaults": table_schema(section),
        "matrix": list_schema(schema_reference("table")),
        "override": list_schema(schema_reference("override")),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "matrix.toml of dlc-matrix",
        **table_schema(top_level, required=["matrix"]),
        "definitions": {
            "version": _version_schema(),
            "table": table_schema(table | section),
            "override": table_schema({"when": condition, **section}, required=["when"]),
            **keys,
        },
    }


def _version_schema() -> Schema:
    long_form = {
        "version": list_schema(SCALAR),
        "range": STRING,
        "pick": enum_schema(*PICKS),
        "extras": list_schema(STRING),
        "index": STRING,
        "build-isolation": BOOLEAN,
    }
    return {
        "description": 'A release, a series, a range, "oldest", "latest", "nightly", "none" or "git+https://…@main".',
        **list_schema({"anyOf": [SCALAR, table_schema(long_form)]}),
    }


def _section_keys() -> dict[str, Schema]:
    """Return the schema of each key that is allowed in [defaults], in a table and in an override."""
    schemas = {name: schema_reference("version") if is_package(name) else _describe(key) for name, key in AXES.items()}
    schemas |= {name: _describe(key) for name, key in (AXIS_GROUPS | SETTINGS).items()}
    for name, key in SETTINGS.items():
        if isinstance(key, ListKey):
            schemas[f"extend-{name}"] = {"description": f"Appends to `{name}`.", **key.json_schema()}
    return schemas


def _describe(key: Key) -> Schema:
    help_without_links = re.sub(r"\[(.*?)\]\(\S+?\)", r"\1", key.help)
    if isinstance(key, TableKey):
        schema = table_schema({name: _describe(inner) for name, inner in key.keys.items()})
    else:
        schema = key.json_schema()
    return {"description": help_without_links, **schema}

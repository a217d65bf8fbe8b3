"""The JSON Schema of matrix.toml, for editors. It is looser than the reader, which has the last word."""

import re
import tomllib
from importlib import resources
from typing import Any

from dlc_matrix.catalog.bases import GLIBC
from dlc_matrix.matrix.axes import AXES, is_package
from dlc_matrix.matrix.kubernetes import SCHEMAS
from dlc_matrix.matrix.long_form import PICKS
from dlc_matrix.matrix.measures import GATE_KEYS, METRIC_KEYS
from dlc_matrix.matrix.settings import LISTS, SINGLE

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_SCALAR: Schema = {"type": ["string", "number"]}
_FLAG: Schema = {"type": "boolean"}
_VALUES: dict[str, Schema] = {
    "os": {**_TEXT, "examples": list(GLIBC)},
    "resolution": {"enum": ["highest", "lowest-direct", "locked"]},
    "toolkit": {"enum": ["runtime", "devel"]},
    "platform": {"enum": ["x86_64", "aarch64", "amd64", "arm64"]},
    "without-gpu": {"enum": ["require", "skip", "cpu"]},
    "as-of": {},  # TOML has dates, and JSON has none
    "allow-failure": _FLAG,
    "substitutes": _FLAG,
}


def described_keys() -> dict[str, dict[str, dict[str, str]]]:
    """Each key's `about` and `default`, by the table of the reference that it is in."""
    return tomllib.loads((resources.files(__package__) / "keys.toml").read_text(encoding="utf-8"))


def matrix_schema() -> Schema:
    long_form = {
        "version": _several(_SCALAR),
        "range": _TEXT,
        "pick": {"enum": list(PICKS)},
        "extras": _several(_TEXT),
        "index": _TEXT,
        "build-isolation": _FLAG,
    }
    version = {
        "description": 'A release, a series, a range, "latest", "nightly", "none" or "git+https://…@main".',
        **_several({"anyOf": [_SCALAR, _table(long_form)]}),
    }
    keys = _section_keys()
    section = {key: _ref(key) for key in keys}
    condition = {"type": "object", "minProperties": 1, "description": "Axes, each with a value, a range or a list."}
    entry = {"name": {**_TEXT, "description": "Goes into the ids of its cells, and selects them."}, **section}
    table = {
        "name": {**_TEXT, "description": "Starts the ids of its cells, and selects them."},
        "default": {**_FLAG, "description": "false keeps it out unless it is named, or with --all."},
        "one-of": {**_several(_table(entry)), "description": "One more dimension, whose values move together."},
        "exclude": _several(condition),
    }
    override = {**_table({"when": condition, **section}), "required": ["when"]}
    top = {"defaults": _table(section), "matrix": _several(_ref("table")), "override": _several(_ref("override"))}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "matrix.toml of dlc-matrix",
        **_table(top),
        "required": ["matrix"],
        "definitions": {"version": version, "table": _table({**table, **section}), "override": override, **keys},
    }


def _section_keys() -> dict[str, Schema]:
    keys = {axis: _several(_VALUES.get(axis, _SCALAR)) for axis in AXES if not is_package(axis)}
    keys["packages"] = {"type": "object", "additionalProperties": _ref("version")}
    keys["env"] = {"type": "object", "additionalProperties": _several({"type": ["string", "number", "boolean"]})}
    keys["indexes"] = {"type": "object", "additionalProperties": _TEXT}
    keys |= {key: _VALUES.get(key, _SCALAR) for key in SINGLE} | {key: _several(_SCALAR) for key in LISTS}
    keys["metrics"] = _several({**_table(dict.fromkeys(METRIC_KEYS, _TEXT)), "required": list(METRIC_KEYS)})
    gate = {**dict.fromkeys(GATE_KEYS, _SCALAR), "baseline": {"type": ["string", "object"]}}
    keys["gates"] = _several({**_table(gate), "required": ["metric"]})
    keys["runs-on"] = {"anyOf": [_several(_TEXT), _table({"group": _TEXT, "labels": _several(_TEXT)})]}
    keys["kubernetes"] = _table(SCHEMAS)
    told = {key: entry["about"] for group in described_keys().values() for key, entry in group.items()}
    about = {key: re.sub(r"\[(.*?)\]\(\S+?\)", r"\1", text) for key, text in told.items()}  # without its links
    return {
        **{axis: _ref("version") for axis in AXES if is_package(axis)},
        **{key: {"description": about[key], **schema} for key, schema in keys.items()},
        **{f"extend-{key}": {"description": f"Appends to {key}.", **keys[key]} for key in LISTS},
    }


def _several(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _table(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}

"""The matrix that `init` is drafting, and how it is written as TOML."""

import json
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field

from dlc_matrix.matrix.axes import AXES

_FALLBACKS = {
    "without-gpu": ("cpu", "run even if the host has too few GPUs"),
    "substitutes": (True, "allow another base image, CUDA build or runtime"),
}
_COMMENT_WIDTH = 118

# The axes of one cell, by their keys in a cell: "python", "cuda" or a package's name.
Axes = dict[str, str]


@dataclass(frozen=True)
class Draft:
    settings: Mapping[str, object]
    # The axes that every cell has.
    shared: Axes = field(default_factory=dict)
    # The entries of `one-of`, by name.
    entries: Mapping[str, Axes] = field(default_factory=dict)
    comments: tuple[str, ...] = ()

    def render(self) -> str:
        lines = ["[defaults]", *(_format_pair(key, value) for key, value in self.settings.items())]
        if unset := {key: fallback for key, fallback in _FALLBACKS.items() if key not in self.settings}:
            lines.append("# A cell that falls back is reported as partial, never as passed.")
            lines += [f"# {_format_pair(key, value):23}# {why}" for key, (value, why) in unset.items()]
        lines += ["", "[[matrix]]", *(_format_pair(key, value) for key, value in _as_table(self.shared).items())]
        if self.entries and all(axes.keys() == {"python"} for axes in self.entries.values()):
            lines.append(_format_pair("python", [axes["python"] for axes in self.entries.values()]))
        elif self.entries:
            entries = (_format_value({"name": name, **_as_table(axes)}) for name, axes in self.entries.items())
            lines += ["one-of = [", *(f"    {entry}," for entry in entries), "]"]
        lines += [f"# {line}" for comment in self.comments for line in textwrap.wrap(comment, _COMMENT_WIDTH)]
        return "\n".join([*lines, ""])


def _as_table(axes: Axes) -> dict[str, object]:
    table: dict[str, object] = {key: value for key, value in axes.items() if key in AXES}
    if packages := {key: value for key, value in axes.items() if key not in AXES}:
        table["packages"] = packages
    return table


def _format_pair(key: str, value: object) -> str:
    return f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else _format_value(key)} = {_format_value(value)}"


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_format_pair(*item) for item in value.items())} }}"
    return json.dumps(value, ensure_ascii=False)

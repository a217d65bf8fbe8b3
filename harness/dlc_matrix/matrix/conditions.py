"""Evaluates the conditions of `exclude` and `when`."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from dlc_matrix.catalog.base_images import choose_default_os
from dlc_matrix.catalog.frameworks import CPU, find_release
from dlc_matrix.matrix.axes import IMAGE_AXES, is_package, parse_axis_value
from dlc_matrix.matrix.cell import Cell, ChooseVersion
from dlc_matrix.matrix.document import InvalidValueError, KeyPath
from dlc_matrix.matrix.values import parse_text
from dlc_matrix.matrix.versions import LATEST, NIGHTLY, NONE, parse_version_spec, satisfies

TABLE_NAME = "name"
_NUMERIC_AXES = ("python", "cuda", "toolkit-cuda", "gpus")


def parse_pattern(axis: str, value: object) -> str:
    if axis in (TABLE_NAME, *IMAGE_AXES):
        return parse_text(value)
    if axis in _NUMERIC_AXES and isinstance(value, str) and _is_range(value):
        return parse_version_spec(value).specifier
    return parse_axis_value(axis, value)


def _is_range(pattern: str) -> bool:
    return pattern.lstrip().startswith(("<", ">", "=", "!", "~"))


@dataclass(frozen=True)
class Condition:
    """A condition holds for a cell if each of its axes matches one of that axis's patterns."""

    patterns: Mapping[str, tuple[str, ...]]
    path: KeyPath

    def holds(self, cell: Cell, choose: ChooseVersion) -> bool:
        # Axes that need no lookup are checked first, which often avoids a request to the index.
        axes = sorted(self.patterns, key=lambda axis: axis in cell.packages and not cell.packages[axis].exact)
        return all(any(_axis_matches(cell, axis, pattern, choose) for pattern in self.patterns[axis]) for axis in axes)


def _axis_matches(cell: Cell, axis: str, pattern: str, choose: ChooseVersion) -> bool:
    if axis == TABLE_NAME:
        return pattern in cell.names
    if axis in IMAGE_AXES:
        return axis in cell.axes and any(fnmatchcase(cell.axes[axis], glob) for glob in (pattern, f"*/{pattern}"))
    if is_package(axis):
        return _package_matches(cell, axis, pattern, choose)
    value = _get_effective_value(cell, axis, choose)
    if value is None or axis not in _NUMERIC_AXES or not (value[0].isdigit() and pattern[-1] in "*0123456789"):
        return value == pattern
    if _is_range(pattern):
        # "<=3.10" should include 3.10.12, so the patch number is compared only if the pattern has one.
        parts = max(2, *(piece.count(".") + 1 for piece in pattern.split(",")))
        return satisfies(".".join(value.split(".")[:parts]), pattern)
    return f"{value}.".startswith(f"{pattern}.")


def _package_matches(cell: Cell, name: str, pattern: str, choose: ChooseVersion) -> bool:
    written = cell.axes.get(name, NONE)
    if written == pattern:
        return True
    if (
        written == NONE
        or pattern in (NONE, LATEST, NIGHTLY)
        or parse_version_spec(pattern).git
        or parse_version_spec(pattern).oldest
    ):
        return False
    requested = cell.packages[name]
    version = requested.exact or (requested.minor if cell.image else choose(cell, name))
    return version is not None and satisfies(version, parse_version_spec(pattern).specifier)


def _get_effective_value(cell: Cell, axis: str, choose: ChooseVersion) -> str | None:
    """Return the cell's value on an axis, or the default if the matrix does not set it."""
    if axis in cell.axes:
        return cell.axes[axis]
    if axis == "resolution":
        return "highest"
    if axis == "platform":
        return cell.settings.platform or _detect_platform()
    if cell.image:  # The remaining axes are unknown until the image is inspected.
        return None
    if axis == "python":
        return cell.python
    if axis == "gpus":
        return cell.gpus
    if axis == "toolkit-cuda":
        return _get_effective_value(cell, "cuda", choose)
    if axis == "os":
        cuda = _get_effective_value(cell, "toolkit-cuda", choose)
        return choose_default_os(None if cuda == CPU else cuda)
    if axis == "cuda" and cell.framework and cell.cuda is None:
        version = cell.packages[cell.framework].minor or choose(cell, cell.framework)
        release = find_release(cell.framework, version, cell.planned_platform)
        return release.default_cuda if release else None
    return cell.cuda if axis == "cuda" else None


def _detect_platform() -> str | None:
    try:
        return parse_axis_value("platform", platform.machine())
    except InvalidValueError:
        return None

"""Parses the `metrics` and `gates` settings."""

import math
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from dlc_matrix.matrix import values
from dlc_matrix.matrix.axes import AXES, get_group_axis, parse_axis_value
from dlc_matrix.matrix.document import InvalidValueError
from dlc_matrix.matrix.keys import SCALAR, STRING, table_schema

METRIC_KEYS = ("name", "regex")
GATE_KEYS = ("metric", "test", "min", "max", "value", "tolerance", "drift", "baseline")
METRIC_SCHEMA = table_schema(dict.fromkeys(METRIC_KEYS, STRING), required=METRIC_KEYS)
GATE_SCHEMA = table_schema(
    {**dict.fromkeys(GATE_KEYS, SCALAR), "baseline": {"type": ["string", "object"]}}, required=["metric"]
)


@dataclass(frozen=True)
class Metric:
    name: str
    regex: str  # The first group captures the value.


@dataclass(frozen=True)
class Margin:
    """An allowed difference, either absolute or as a percentage."""

    amount: float
    percent: bool = False

    def around(self, centre: float) -> float:
        return abs(centre) * self.amount / 100 if self.percent else self.amount

    def __str__(self) -> str:
        return f"{self.amount:.12g}%" if self.percent else f"{self.amount:.12g}"


@dataclass(frozen=True)
class Gate:
    metric: str
    test: str | None = None
    min: float | None = None
    max: float | None = None
    value: float | None = None
    tolerance: Margin | None = None
    drift: Margin | None = None
    # As written, this is a cell's id, a glob, or the axes in which the baseline differs from the cell. Planning
    # replaces it with the id of the baseline cell.
    baseline: str | tuple[tuple[str, str], ...] | None = None

    def selects(self, test: str | None) -> bool:
        """Return whether the gate applies to the test with this node id.

        The gate may name the test's id, file, class or function, with or without parameters, and may use a glob.
        """
        if self.test is None or test is None:
            return self.test is None
        address, bracket, parameters = test.partition("[")
        parts = address.split("::")
        ends = range(len(parts) + 1)
        names = ["::".join(parts[start:end]) for start in ends for end in ends if start < end]
        names += ["::".join(parts[start:]) + bracket + parameters for start in range(len(parts))]
        return any(fnmatchcase(name, self.test.replace("[", "[[]")) for name in names)

    def __str__(self) -> str:
        # This text is the gate's test id in stored results, so it must not change.
        limits = []
        if self.min is not None:
            limits.append(f">= {self.min:.12g}")
        if self.max is not None:
            limits.append(f"<= {self.max:.12g}")
        if self.value is not None:
            limits.append(f"= {self.value:.12g} +/- {self.tolerance}")
        if self.drift:
            limits.append(f"within {self.drift} of {self.baseline}")
        subject = f"{self.metric} of {self.test}" if self.test else self.metric
        return f"{subject} {' and '.join(limits)}"


def parse_metric(value: object) -> Metric:
    raw = values.parse_table(value, "{ name = \"loss\", regex = 'loss = (\\S+)' }", METRIC_KEYS, required=METRIC_KEYS)
    regex = values.parse_text(raw["regex"])
    try:
        groups = re.compile(regex).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidValueError(
            f"the regex is not valid: {error}; write it in single quotes, as Python reads it"
        ) from None
    if not groups:
        raise InvalidValueError(
            "the regex has no group for the value; put that part in parentheses, as in 'loss = (\\S+)'"
        )
    if "\b" in regex:
        raise InvalidValueError("in double quotes, \\b is a backspace; write the regex in single quotes")
    return Metric(values.parse_text(raw["name"]).strip(), regex)


def parse_gate(value: object) -> Gate:
    raw = values.parse_table(value, '{ metric = "loss", max = 0.5 }', GATE_KEYS, required=["metric"])
    fields: dict[str, Any] = {key: values.parse_text(raw[key]).strip() for key in ("metric", "test") if key in raw}
    fields |= {key: _parse_number(raw[key], f"a number for {key}") for key in ("min", "max", "value") if key in raw}
    fields |= {key: _parse_margin(raw[key], key) for key in ("tolerance", "drift") if key in raw}
    gate = Gate(**fields, baseline=_parse_baseline(raw["baseline"]) if "baseline" in raw else None)
    if not raw.keys() & {"min", "max", "value", "drift"}:
        raise InvalidValueError(
            "this gate has no limit, so it can never fail; give it a min, a max, a value or a drift"
        )
    if ("value" in raw) != ("tolerance" in raw):
        raise InvalidValueError("value and tolerance must be used together, as in value = 83.9, tolerance = 0.5")
    if "baseline" in raw and "drift" not in raw:
        raise InvalidValueError('a baseline needs a limit, as in drift = "2%"')
    if gate.min is not None and gate.max is not None and gate.min > gate.max:
        raise InvalidValueError("min is above max, so this gate can never pass; swap them")
    return gate


def _parse_number(value: object, what: str) -> float:
    try:
        number = float(values.parse_scalar(value, what))
    except (ValueError, OverflowError):
        raise values.mismatch_error(what, value) from None
    if not math.isfinite(number):
        raise values.mismatch_error(what, value)
    return number


def _parse_margin(value: object, key: str) -> Margin:
    what = f'a {key} of at least 0, such as 0.5 or "2%"'
    text = values.parse_scalar(value, what).strip()
    if (amount := _parse_number(text.removesuffix("%"), what)) < 0:
        raise values.mismatch_error(what, value)
    return Margin(amount, text.endswith("%"))


def _parse_baseline(value: object) -> str | tuple[tuple[str, str], ...]:
    if not isinstance(value, dict) or not value:
        return values.parse_scalar(value, 'a cell\'s id, or axes as in { transformers = "4.57.6" }').strip()
    axes: dict[str, object] = {}
    for key, item in value.items():
        if key in ("packages", "env") and isinstance(item, dict):
            axes |= {get_group_axis(key, name): inner for name, inner in item.items()}
        else:
            axes[key if key in AXES else get_group_axis("packages", key)] = item
    return tuple((axis, parse_axis_value(axis, item)) for axis, item in axes.items())

"""Checks a cell's metrics against its gates."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.matrix.gates import Gate, Margin
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import (
    GATE_DEVIATION,
    HARNESS_NAME,
    MISSING_METRIC,
    NOT_REACHED,
    Case,
    CaseKind,
    CellResult,
    Outcome,
    Reason,
    Status,
)
from dlc_matrix.results.verdict import judge_pass
from dlc_matrix.util.text import find_nearest, pluralize


class _Violation(NamedTuple):
    message: str
    kind: CaseKind | None = None


def apply_gates(result: CellResult, cells: Mapping[str, CellResult]) -> CellResult:
    """Return the result with a case for each gate, and with the status that follows from them.

    It can be called again on its own output when more baseline cells have finished.
    """
    if not result.gates:
        return result
    if why := _explain_unjudged(result):
        message = f"{NOT_REACHED}: {why}"
        skipped = (
            Case(_format_case_id(gate), Outcome.SKIPPED, message=message, kind=CaseKind.NOT_REACHED)
            for gate in result.gates
        )
        return replace(result, gate_cases=tuple(skipped))
    cases = {gate: _evaluate_gate(gate, result, cells) for gate in result.gates}
    missing_baselines = dict.fromkeys(
        str(gate.baseline) for gate, case in cases.items() if case.outcome is Outcome.SKIPPED
    )
    deviations = [deviation for deviation in result.deviations if deviation.kind != GATE_DEVIATION]
    if missing_baselines:
        deviations.append(Deviation(GATE_DEVIATION, f"a comparison with {', '.join(missing_baselines)}", "none"))
    result = replace(result, gate_cases=tuple(cases.values()), deviations=tuple(deviations))
    if result.reason.code == ReasonCode.TESTS_FAILED:
        return result
    if failed := sum(case.outcome.failing for case in cases.values()):
        status, reason = Status.FAILED, Reason(ReasonCode.GATES_FAILED, f"{pluralize(failed, 'gate')} failed")
    else:
        status, reason = judge_pass(result.counts["passed"], deviated=bool(deviations))
    return replace(result, status=status, reason=reason, allowed=status.failing and result.allow_failure)


def _explain_unjudged(result: CellResult) -> str | None:
    """Say why the result does not have all of the cell's metrics, if it does not."""
    if result.only_failed:
        return "--last-failed ran only some tests"
    unfinished_part = result.split and not all(part.finished for part in result.split.parts)
    if unfinished_part or not (result.status.passing or result.explained_by_cases):
        return "the cell did not finish"
    return "other shards have parts of the cell" if result.lacks_parts else None


def list_baselines(result: CellResult, case_id: str | None) -> tuple[str, ...]:
    """Return the other cells that the gate with this case id is compared with."""
    gates = (gate for gate in result.gates if gate.drift and _format_case_id(gate) == case_id)
    return tuple(dict.fromkeys(str(gate.baseline) for gate in gates if gate.baseline != result.id))


def applies_to(gate: Gate, result: CellResult, test: str | None, name: str) -> bool:
    if name != gate.metric:
        return False
    if gate.test and test and test in result.masked_matches:
        return gate.test in result.masked_matches[test]
    return gate.selects(test)


def _format_case_id(gate: Gate) -> str:
    # The id omits the baseline's name, so that the gate has the same id in every cell.
    return f"{HARNESS_NAME}::gate[{replace(gate, baseline='the baseline')}]"


def _select_values(gate: Gate, result: CellResult) -> dict[str | None, float]:
    return {test: value for (test, name), value in result.final_metrics.items() if applies_to(gate, result, test, name)}


def _evaluate_gate(gate: Gate, result: CellResult, cells: Mapping[str, CellResult]) -> Case:
    case_id, values = _format_case_id(gate), _select_values(gate, result)
    if not values:
        return Case(case_id, Outcome.FAILED, message=_describe_missing(gate, result), kind=CaseKind.MISSING_METRIC)
    baseline = result if gate.baseline == result.id else cells.get(str(gate.baseline))
    compared = baseline is not None and baseline.status is not Status.NOT_RUN and not baseline.lacks_parts
    violations = [
        _Violation(message)
        for test, value in values.items()
        for message in _check_limits(gate, _format_label(gate, test), value)
    ]
    if gate.drift and baseline and compared:
        violations += _check_drift(gate, gate.drift, values, _select_values(gate, baseline))
    if violations:
        first, text = violations[0], "\n".join(violation.message for violation in violations)
        return Case(case_id, Outcome.FAILED, message=first.message, text=text, kind=first.kind)
    if gate.drift and not compared:
        return Case(case_id, Outcome.SKIPPED, message=f"not compared: {gate.baseline} has not run")
    return Case(case_id, Outcome.PASSED)


def _describe_missing(gate: Gate, result: CellResult) -> str:
    names = {name for _, name in result.final_metrics}
    if gate.metric in names:
        hint = f'only tests other than "{gate.test}" recorded it'
    elif nearest := find_nearest(gate.metric, names):
        hint = f'did you mean "{nearest}"?'
    else:
        hint = "no test that ran recorded it, and no regex found it in the tests' output (pytest shows that under -s)"
        if any(case.id.startswith("command::") for case in result.cases):
            hint = (
                "no regex found it in the commands' output, and no JUnit report has it "
                "(for record_metric, run pytest with --junitxml=$DLC_MATRIX_JUNIT)"
            )
    return f"{MISSING_METRIC}: the metric {gate.metric}; {hint}"


def _format_label(gate: Gate, test: str | None) -> str:
    return f"{gate.metric} of {test}" if test else gate.metric


def _check_limits(gate: Gate, label: str, value: float) -> Iterator[str]:
    if not math.isfinite(value):
        yield f"{label} is {value}"
        return
    if gate.min is not None and value < gate.min:
        yield f"{label} is {value:.12g}, under the minimum of {gate.min:.12g}"
    if gate.max is not None and value > gate.max:
        yield f"{label} is {value:.12g}, over the maximum of {gate.max:.12g}"
    if gate.value is not None and gate.tolerance and not _is_within(value, gate.value, gate.tolerance):
        yield f"{label} is {value:.12g}, more than {gate.tolerance} from {gate.value:.12g}"


def _check_drift(
    gate: Gate, limit: Margin, values: Mapping[str | None, float], baseline: Mapping[str | None, float]
) -> Iterator[_Violation]:
    for test in dict.fromkeys([*values, *baseline]):
        label = _format_label(gate, test)
        if test not in values or test not in baseline:
            has, lacks = ("this cell", gate.baseline) if test in values else (gate.baseline, "this cell")
            message = f"{MISSING_METRIC}: {label}, which {has} recorded but {lacks} did not"
            yield _Violation(message, CaseKind.MISSING_METRIC)
        elif not _is_within(values[test], baseline[test], limit):
            yield _Violation(
                f"{label} is {values[test]:.12g}, more than {limit} from the {baseline[test]:.12g} of {gate.baseline}"
            )


def _is_within(value: float, centre: float, margin: Margin) -> bool:
    # Allow for rounding: in floating point, 0.4 - 0.3 is slightly more than 0.1.
    distance, limit = abs(value - centre), margin.around(centre)
    return math.isfinite(distance) and (distance <= limit or math.isclose(distance, limit, rel_tol=1e-12))

"""Compares what `record_model` recorded in two cells, and finds the first module whose output differs."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from dlc_matrix.results.model import CellResult
from dlc_matrix.results.recordings import ModelRecording, ModuleCall, TensorSummary

# Relative differences that rounding alone does not reach.
_DEFAULT_TOLERANCE = 1e-4
_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}
# An output within this part of the tolerance counts as equal, and not merely as close.
_EQUAL = 0.01


class Origin(StrEnum):
    """Where a difference in a module's output comes from."""

    PARAMETERS = "parameters"
    INPUT = "input"  # It arose before the call, in the code of the caller.
    MODULE = "module"
    UNKNOWN = "unknown"  # Its input was not recorded.


@dataclass(frozen=True)
class OutputDifference:
    """The first difference between two recordings of a model. The field names are keys of results.json."""

    test: str
    model: str
    module: str  # such as "model.encoder.layer.0", where "model" is the name of the recording
    type: str
    call: int  # which call of that module it is, from 1
    difference: float | None  # relative; None if the sizes or the numbers of NaN and infinite elements differ
    tolerance: float
    origin: Origin
    caller: str | None  # the module that called it


@dataclass(frozen=True)
class Divergence:
    """Cells in which a model's output first differs from that in the baseline cell at the same module."""

    baseline: str
    cells: tuple[str, ...]
    first: OutputDifference  # from the first of the cells


def find_divergences(results: Sequence[CellResult]) -> list[Divergence]:
    """Compare each recording with that of the cell's drift baseline, or else of the first cell that has one."""
    recordings = {result.id: _list_recordings(result) for result in results}
    first_cells = {key: cell for cell, recorded in reversed(recordings.items()) for key in recorded}
    grouped: dict[object, Divergence] = {}
    for result in results:
        gated = [str(gate.baseline) for gate in result.gates if gate.drift]
        for key, recording in recordings[result.id].items():
            baseline = next((cell for cell in gated if key in recordings.get(cell, ())), first_cells[key])
            if baseline != result.id and (found := find_first_difference(key[0], recordings[baseline][key], recording)):
                group = (baseline, key, found.module, found.origin)
                known = grouped.get(group, Divergence(baseline, (), found))
                grouped[group] = replace(known, cells=(*known.cells, result.id))
    return list(grouped.values())


def compare_recordings(earlier: CellResult, current: CellResult) -> tuple[OutputDifference, ...]:
    """Return the first difference of each model between two runs of one cell."""
    old, new = _list_recordings(earlier), _list_recordings(current)
    return tuple(filter(None, (find_first_difference(key[0], old[key], new[key]) for key in new if key in old)))


def _list_recordings(result: CellResult) -> dict[tuple[str, str], ModelRecording]:
    return {(case.id, recording.name): recording for case in result.notable_cases for recording in case.recordings}


def find_first_difference(test: str, before: ModelRecording, after: ModelRecording) -> OutputDifference | None:
    counterparts = _match_calls(before, after)
    distances = {index: _compare_outputs(other, after.calls[index]) for index, other in counterparts.items()}
    stated = max(before.tolerance or 0, after.tolerance or 0)
    tolerance = stated or _DEFAULT_TOLERANCE
    for index, other in counterparts.items():
        call = after.calls[index]
        if not stated:
            # The rounding of a narrow type stays in everything that is computed from it.
            tolerance = max([tolerance, *(_TOLERANCES.get(out.dtype, 0) for out in (*other.outputs, *call.outputs))])
        if distances[index] <= tolerance:
            continue
        # A release may move work between modules. That changes nothing if a module around them returns the same.
        callers = list(_find_callers(after.calls, index))
        if any(distances.get(caller, math.inf) <= tolerance * _EQUAL for caller in callers):
            continue
        return OutputDifference(
            test,
            after.name,
            _format_path(after, call),
            call.type,
            sum(earlier.module == call.module for earlier in after.calls[: index + 1]),
            float(f"{distances[index]:.2g}") if math.isfinite(distances[index]) else None,
            tolerance,
            _find_origin(other, call, tolerance, distances[index]),
            _format_path(after, after.calls[callers[0]]) if callers else None,
        )
    return None


def _match_calls(before: ModelRecording, after: ModelRecording) -> dict[int, ModuleCall]:
    """For the index of each call in `after` that can be compared, return the same call in `before`."""
    earlier: dict[str, list[ModuleCall]] = {}
    for call in before.calls:
        earlier.setdefault(call.module, []).append(call)
    numbers: Counter[str] = Counter()
    matched = {}
    for index, call in enumerate(after.calls):
        same_module = earlier.get(call.module, [])
        if numbers[call.module] < len(same_module) and call.outputs and same_module[numbers[call.module]].outputs:
            matched[index] = same_module[numbers[call.module]]
        numbers[call.module] += 1
    return matched


def _find_callers(calls: Sequence[ModuleCall], index: int) -> Iterator[int]:
    depth = calls[index].depth
    for later in range(index + 1, len(calls)):
        if calls[later].depth < depth:
            depth = calls[later].depth
            yield later


def _format_path(recording: ModelRecording, call: ModuleCall) -> str:
    return f"{recording.name}.{call.module}" if call.module else recording.name


def _find_origin(before: ModuleCall, after: ModuleCall, tolerance: float, distance: float) -> Origin:
    shared = before.parameters.keys() & after.parameters.keys()
    if any(_measure_distance(before.parameters[key], after.parameters[key]) > tolerance for key in shared):
        return Origin.PARAMETERS
    if not (before.inputs and after.inputs):
        return Origin.UNKNOWN
    # A difference that was just within the tolerance may have been passed on, and grown a little.
    passed_on = _measure_distance(before.inputs[0], after.inputs[0]) > min(tolerance, distance / 10)
    return Origin.INPUT if passed_on else Origin.MODULE


def _compare_outputs(before: ModuleCall, after: ModuleCall) -> float:
    """Releases add and drop optional outputs, so those after the first count only if all the shapes agree."""
    same_shapes = [output.shape for output in before.outputs] == [output.shape for output in after.outputs]
    count = len(after.outputs) if same_shapes else 1
    return max(map(_measure_distance, before.outputs[:count], after.outputs[:count]))


def _measure_distance(first: TensorSummary, second: TensorSummary) -> float:
    """Estimate the distance between two tensors, relative to the larger of their norms."""
    sizes = math.prod(first.shape), math.prod(second.shape)
    if sizes[0] != sizes[1]:
        return 0.0 if all(sizes) and _is_repetition(first, second, *sizes) else math.inf
    if first.non_finite != second.non_finite:
        return math.inf
    scale = max(first.norm, second.norm)
    # The difference of the norms is a lower bound, which the sketch may fall short of by chance.
    return max(math.dist(first.sketch, second.sketch), abs(first.norm - second.norm)) / scale if scale else 0.0


def _is_repetition(first: TensorSummary, second: TensorSummary, first_size: int, second_size: int) -> bool:
    """Return whether one tensor seems to be the other, repeated for each row of the batch instead of broadcast."""
    scale = first.norm / math.sqrt(first_size)
    gaps = (first.total / first_size - second.total / second_size, scale - second.norm / math.sqrt(second_size))
    multiple = max(first_size, second_size) % min(first_size, second_size) == 0
    return multiple and all(abs(gap) <= scale * _DEFAULT_TOLERANCE * _EQUAL for gap in gaps)

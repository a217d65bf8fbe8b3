"""Reads and writes a cell's result.json, which `--resume`, `report` and the comparison with the last run use.

The keys of the file are the field names of `CellResult` and its nested classes, so those names must not change. The
cases go through msgspec for speed, unless they hold what only `json` accepts: NaN, or the lone surrogates that a test's
output can contain.
"""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from dlc_matrix.results.model import Case, CaseKind, CellResult, Outcome, infer_case_kind
from dlc_matrix.results.recordings import ModelRecording

FORMAT = 1
FILE_NAME = "result.json"


class _StoredCase(msgspec.Struct, gc=False):
    id: str
    outcome: Outcome
    seconds: float = 0.0
    message: str = ""
    text: str = ""
    output: str = ""
    metrics: tuple[tuple[str, str | float], ...] = ()
    flaky: str = ""
    # Format 1 began without these. `kind` is written only if the message does not imply its value.
    kind: CaseKind | UnsetType | None = UNSET
    recordings: tuple[ModelRecording, ...] | UnsetType = UNSET


_CASE_KEYS = ("cases", "gate_cases")
_CASES_DECODER = msgspec.json.Decoder(list[_StoredCase], strict=False)
_KEYS_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])


def render_result(result: CellResult, artifacts: list[str] | None = None) -> str:
    """Return the text of result.json. It lists the cell's `artifacts`, so that a later run removes no other files."""
    document = {"format": FORMAT, **dataclasses.asdict(dataclasses.replace(result, cases=(), gate_cases=()))}
    document["log_metrics"] = _encode_metrics(result.log_metrics)
    if artifacts is not None:
        document["artifacts"] = artifacts
    head = json.dumps({key: value for key, value in document.items() if key not in _CASE_KEYS})
    return f'{head[:-1]}, "cases": {_render_cases(result.cases)}, "gate_cases": {_render_cases(result.gate_cases)}}}\n'


def load_result(path: Path) -> CellResult | None:
    """Return the stored result, or None if the file is missing, damaged or in a newer format."""
    try:
        document = _parse(path.read_bytes())
        if document["format"] != FORMAT:
            return None
        cases, gate_cases = (_decode_cases(document.pop(key, ())) for key in _CASE_KEYS)
        result = msgspec.convert(document, CellResult, strict=False)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return dataclasses.replace(result, cases=cases, gate_cases=gate_cases)


def load_artifact_names(path: Path) -> list[str] | None:
    """Return the names of the cell's artifacts, or None if the file does not list them."""
    try:
        return msgspec.convert(_parse(path.read_bytes())["artifacts"], list[str])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _parse(content: bytes) -> Any:
    """Return the document, if possible with its cases still as text."""
    try:
        values = _KEYS_DECODER.decode(content)
    except ValueError:
        return json.loads(content)
    return {key: raw if key in _CASE_KEYS else json.loads(bytes(raw)) for key, raw in values.items()}


def _decode_cases(value: object) -> tuple[Case, ...]:
    if isinstance(value, msgspec.Raw):
        try:
            stored = _CASES_DECODER.decode(value)
        except ValueError:
            return _decode_cases(json.loads(bytes(value)))
    else:
        stored = msgspec.convert(value, list[_StoredCase], strict=False)
    return tuple(
        [
            Case(
                sys.intern(case.id),
                case.outcome,
                case.seconds,
                case.message,
                case.text,
                case.output,
                tuple((name, float(value)) for name, value in case.metrics) if case.metrics else (),
                case.flaky,
                (infer_case_kind(case.outcome, case.message) if case.message else None)
                if case.kind is UNSET
                else case.kind,
                case.recordings or (),
            )
            for case in stored
        ]
    )


def _render_cases(cases: Sequence[Case]) -> str:
    stored = [
        _encode_case(case)
        if case.message or case.metrics or case.kind or case.recordings
        else _StoredCase(case.id, case.outcome, case.seconds, "", case.text, case.output, (), case.flaky)
        for case in cases
    ]
    # msgspec writes null for NaN and infinity, and does not escape characters outside ASCII.
    if not [case for case in cases if case.recordings or not math.isfinite(case.seconds)]:
        with contextlib.suppress(UnicodeError):
            return msgspec.json.encode(stored).decode("ascii")
    return json.dumps(msgspec.to_builtins(stored))


def _encode_case(case: Case) -> _StoredCase:
    kind = UNSET if case.kind is infer_case_kind(case.outcome, case.message) else case.kind
    texts = (case.message, case.text, case.output)
    metrics = _encode_metrics(case.metrics)
    return _StoredCase(case.id, case.outcome, case.seconds, *texts, metrics, case.flaky, kind, case.recordings or UNSET)


def _encode_metrics(metrics: tuple[tuple[str, float], ...]) -> tuple[tuple[str, str], ...]:
    """Store the values as strings, because JSON has no NaN."""
    return tuple((name, str(value)) for name, value in metrics)

"""Reads and writes a cell's result.json, which `--resume`, `report` and the comparison with the last run use.

The keys of the file are the field names of `CellResult` and its nested classes, so those names must not change. The
bytes go through `json`, because msgspec rejects the lone surrogates that a test's output can contain.
"""

import dataclasses
import json
from pathlib import Path

import msgspec

from dlc_matrix.results.model import Case, CellResult, Outcome, infer_case_kind

FORMAT = 1
FILE_NAME = "result.json"


def render_result(result: CellResult, artifacts: list[str] | None = None) -> str:
    """Return the text of result.json. It lists the cell's `artifacts`, so that a later run removes no other files."""
    # The cases are converted separately, because there may be thousands and `asdict` copies every value.
    document = dataclasses.asdict(dataclasses.replace(result, cases=(), gate_cases=()))
    for key in ("cases", "gate_cases"):
        document[key] = [_encode_case(case) for case in getattr(result, key)]
    if artifacts is not None:
        document["artifacts"] = artifacts
    return json.dumps({"format": FORMAT, **document, "log_metrics": _encode_metrics(result.log_metrics)}) + "\n"


def load_result(path: Path) -> CellResult | None:
    """Return the stored result, or None if the file is missing, damaged or in a newer format."""
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            return None
        for case in (*document.get("cases", ()), *document.get("gate_cases", ())):
            case.setdefault("kind", infer_case_kind(Outcome(case["outcome"]), case.get("message", "")))
        return msgspec.convert(document, CellResult, strict=False)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def load_artifact_names(path: Path) -> list[str] | None:
    """Return the names of the cell's artifacts, or None if the file does not list them."""
    try:
        return msgspec.convert(json.loads(path.read_bytes())["artifacts"], list[str])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _encode_case(case: Case) -> dict[str, object]:
    """Format 1 began without `kind`, so the key is written only if the message does not imply its value."""
    encoded = {**vars(case), "metrics": _encode_metrics(case.metrics)}
    if case.kind is infer_case_kind(case.outcome, case.message):
        del encoded["kind"]
    encoded.pop("recordings", None)
    if case.recordings:
        encoded["recordings"] = msgspec.to_builtins(case.recordings)
    return encoded


def _encode_metrics(metrics: tuple[tuple[str, float], ...]) -> list[tuple[str, str]]:
    """Store the values as strings, because JSON has no NaN."""
    return [(name, str(value)) for name, value in metrics]

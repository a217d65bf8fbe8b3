"""results.json."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from dlc_matrix import __version__
from dlc_matrix.analysis.causes import Cause, Finding
from dlc_matrix.analysis.changes import Comparison
from dlc_matrix.analysis.explanation import Explanation
from dlc_matrix.reports.findings import commands_of, sentence_of
from dlc_matrix.results.diagnosis import Diagnosis
from dlc_matrix.results.model import CellResult

FORMAT = 1
NAME = "results.json"


def render_results(explanation: Explanation) -> str:
    document = {
        "format": FORMAT,
        "dlc_matrix": __version__,
        "exit_code": explanation.code,
        "cells": list(map(_cell, explanation.results)),
        "failures": [_failure(cause, one, explanation) for cause in explanation.causes for one in cause.findings],
        "changes": _changes(explanation.comparison) if explanation.comparison else None,
        "merged": explanation.merged,
        "run": dataclasses.asdict(explanation.origin) if explanation.origin else None,
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def read_results(path: Path) -> dict[str, Any] | None:
    """None if the file is absent, damaged or someone else's."""
    try:
        document = json.loads(path.read_bytes())
        cells = [cell for cell in document["cells"] if isinstance(cell["id"], str)]
        return {**document, "cells": cells} if "dlc_matrix" in document else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def diagnosis_fields(diagnosis: Diagnosis | None) -> dict[str, object]:
    return dataclasses.asdict(diagnosis) if diagnosis else dict.fromkeys(Diagnosis.__dataclass_fields__)


def number(value: float | None) -> float | str | None:
    """JSON has no NaN, and a loss that became one must not vanish."""
    return value if value is None or math.isfinite(value) else str(value)


def _cell(result: CellResult) -> dict[str, object]:
    return {
        "id": result.id,
        "axes": result.axes,
        "status": result.status,
        "allowed": result.allowed,
        "reason": dataclasses.asdict(result.reason),
        "deviations": [dataclasses.asdict(deviation) for deviation in result.deviations],
        "tests": result.counts,
        "skipped_for_gpus": result.skipped_for_gpus,
        "flaky": result.flaky,
        "reused": result.reused,
        "metrics": [{"test": test, "name": name, "value": number(value)} for test, name, value in result.metrics],
        "gates": [{"id": case.id, "outcome": case.outcome, "message": case.message} for case in result.gate_cases],
        "diagnosis": diagnosis_fields(result.diagnosis),
        "seconds": round(result.seconds, 3),
        "runtime": result.runtime,
        "ignored_bounds": result.ignored_bounds,
        "notes": result.notes,
        "image": result.image,
        "digest": result.digest,
        "gpus": result.gpus,
        "imported": result.imported,
        "versions": dict(sorted(result.versions.items())),
    }


def _failure(cause: Cause, finding: Finding, explanation: Explanation) -> dict[str, object]:
    suspects = finding.suspects
    rules = (suspects.rule, *suspects.rivals) if suspects and suspects.rule else ()
    return {
        "sentence": sentence_of(finding),
        "tests": finding.tests,
        "cells": finding.cells,
        "message": cause.message,
        "rules": [list(map(dataclasses.asdict, rule)) for rule in rules],
        "diagnosis": diagnosis_fields(cause.diagnosis),
        "commands": commands_of(finding, explanation.origin),
    }


def _changes(comparison: Comparison) -> dict[str, object]:
    document = dataclasses.asdict(comparison)
    for metric in (metric for cell in document["cells"] for metric in cell["metrics"]):
        metric |= {end: number(metric[end]) for end in ("before", "after")}
    return document

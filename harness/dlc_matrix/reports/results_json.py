"""Renders and loads results.json."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from dlc_matrix import __version__
from dlc_matrix.analysis.causes import Cause, Finding
from dlc_matrix.analysis.changes import Comparison
from dlc_matrix.analysis.model_outputs import Divergence
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.reports.model_outputs import describe_divergence
from dlc_matrix.reports.omissions import list_omissions
from dlc_matrix.reports.text import describe_finding, suggest_commands
from dlc_matrix.results.model import CellResult, Diagnosis, RunMetadata, Split
from dlc_matrix.util.json_text import format_json

FORMAT = 1
FILE_NAME = "results.json"


def render_results(run: RunResult) -> str:
    document = {
        "format": FORMAT,
        "dlc_matrix": __version__,
        "exit_code": run.code,
        "cells": list(map(_encode_cell, run.results)),
        "failures": [_encode_failure(cause, item, run) for cause in run.causes for item in cause.findings],
        "models": list(map(_encode_divergence, run.divergences)),
        "changes": _encode_comparison(run.comparison) if run.comparison else None,
        "merged": run.merged,
        "coverage": vars(run.coverage) if run.coverage else None,
        "omissions": [{"kind": item.kind, "message": item.message} for item in list_omissions(run)],
        "left_out": list(map(vars, run.left_out)),
        "run": _encode_metadata(run.metadata) if run.metadata else None,
    }
    return format_json(document, allow_nan=False)


def load_document(path: Path) -> dict[str, Any] | None:
    """Return the parsed file, or None if it is missing, damaged or was not written by dlc-matrix."""
    try:
        document = json.loads(path.read_bytes())
        cells = [cell for cell in document["cells"] if isinstance(cell["id"], str)]
        return {**document, "cells": cells} if "dlc_matrix" in document else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def encode_diagnosis(diagnosis: Diagnosis | None) -> dict[str, object]:
    return dataclasses.asdict(diagnosis) if diagnosis else dict.fromkeys(Diagnosis.__dataclass_fields__)


def encode_number(value: float | None) -> float | str | None:
    """Return NaN and infinity as strings, because JSON has no such numbers."""
    return value if value is None or math.isfinite(value) else str(value)


def _encode_metadata(metadata: RunMetadata) -> dict[str, object]:
    """The cells that were left out are at the top level, as they are in a plan."""
    return {key: value for key, value in vars(metadata).items() if key != "left_out"}


def _encode_cell(result: CellResult) -> dict[str, object]:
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
        "only_failed": result.only_failed,
        "metrics": [
            {"test": test, "name": name, "value": encode_number(value)} for test, name, value in result.metrics
        ],
        "gates": [{"id": case.id, "outcome": case.outcome, "message": case.message} for case in result.gate_cases],
        "diagnosis": encode_diagnosis(result.diagnosis),
        "seconds": round(result.seconds, 3),
        "split": _encode_split(result.split) if result.split else None,
        "runtime": result.runtime,
        "ignored_bounds": result.ignored_bounds,
        "notes": result.notes,
        "image": result.image,
        "digest": result.digest,
        "gpus": result.gpus,
        "imported": result.imported,
        "versions": dict(sorted(result.versions.items())),
    }


def _encode_split(split: Split) -> dict[str, object]:
    parts = [
        {"index": part.index, "finished": part.finished, "tests": part.tests, "seconds": round(part.seconds, 3)}
        for part in split.parts
    ]
    return {"count": split.count, "parts": parts}


def _encode_failure(cause: Cause, finding: Finding, run: RunResult) -> dict[str, object]:
    attribution = finding.attribution
    rules = (attribution.rule, *attribution.alternatives) if attribution and attribution.rule else ()
    return {
        "sentence": describe_finding(finding),
        "tests": finding.tests,
        "cells": finding.cells,
        "message": cause.message,
        "rules": [list(map(dataclasses.asdict, rule)) for rule in rules],
        "diagnosis": encode_diagnosis(cause.diagnosis),
        "commands": suggest_commands(finding, run.metadata),
    }


def _encode_divergence(divergence: Divergence) -> dict[str, object]:
    cells = {"cells": divergence.cells, "baseline": divergence.baseline}
    return {"sentence": describe_divergence(divergence), **cells, **vars(divergence.first)}


def _encode_comparison(comparison: Comparison) -> dict[str, object]:
    document = dataclasses.asdict(comparison)
    for metric in (metric for cell in document["cells"] for metric in cell["metrics"]):
        metric |= {key: encode_number(metric[key]) for key in ("before", "after")}
    return document

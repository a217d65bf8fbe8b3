"""results.json."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path

from dlc_matrix import __version__
from dlc_matrix.errors import ExitCode
from dlc_matrix.results.model import CellResult

FORMAT = 1


def render_results(results: Sequence[CellResult], code: ExitCode) -> str:
    document = {
        "format": FORMAT,
        "dlc_matrix": __version__,
        "exit_code": code,
        "cells": list(map(_cell, results)),
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def stored_ids(path: Path) -> list[str]:
    """The cells of an earlier run; none if the file is absent or is someone else's."""
    try:
        document = json.loads(path.read_bytes())
        return [str(cell["id"]) for cell in document["cells"]] if "dlc_matrix" in document else []
    except (OSError, ValueError, KeyError, TypeError):
        return []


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
        "metrics": [
            # JSON has no NaN, and a loss that became one must not vanish.
            {"test": case.id, "name": name, "value": value if math.isfinite(value) else str(value)}
            for case in result.cases
            for name, value in case.metrics
        ],
        "diagnosis": dict.fromkeys(("kind", "blame", "cause", "fix", "evidence")),
        "seconds": round(result.seconds, 3),
        "runtime": result.runtime,
        "ignored_bounds": result.ignored_bounds,
        "image": result.image,
        "digest": result.digest,
        "gpus": result.gpus,
        "imported": result.imported,
        "versions": dict(sorted(result.versions.items())),
    }

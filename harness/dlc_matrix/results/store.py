"""A cell's whole result as a file, for --resume, `report` and the comparison with the last run."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.matrix.gates import Gate, Margin
from dlc_matrix.results.model import Case, CellResult, Diagnosis, Outcome, Reason, Status

FORMAT = 1
FILE_NAME = "result.json"


def render_result(result: CellResult, artifacts: list[str] | None = None) -> str:
    """`artifacts` names the files that the cell left, so that a later run removes no others."""
    # The cases apart: there may be thousands, and `asdict` copies each of their values.
    document = dataclasses.asdict(dataclasses.replace(result, cases=(), gate_cases=()))
    for key in ("cases", "gate_cases"):
        document[key] = [{**vars(case), "metrics": _as_text(case.metrics)} for case in getattr(result, key)]
    if artifacts is not None:
        document["artifacts"] = artifacts
    return json.dumps({"format": FORMAT, **document, "log_metrics": _as_text(result.log_metrics)}) + "\n"


def load_result(path: Path) -> CellResult | None:
    """None if it is absent, damaged or from a later release."""
    try:
        found = json.loads(path.read_bytes())
        if found.pop("format") != FORMAT:
            return None
        found.pop("artifacts", None)
        found |= {key: tuple(map(_case, found.get(key, ()))) for key in ("cases", "gate_cases")}
        found |= {key: tuple(found[key]) for key in ("ignored_bounds", "gpus")}
        found |= {"status": Status(found["status"]), "reason": Reason(**found["reason"])}
        found["deviations"] = tuple(Deviation(**one) for one in found["deviations"])
        found["notes"] = tuple(found.get("notes", ()))
        found["log_metrics"] = _as_numbers(found.get("log_metrics", ()))
        found["gates"] = tuple(map(_gate, found.get("gates", ())))
        if diagnosis := found.get("diagnosis"):
            found["diagnosis"] = Diagnosis(**{**diagnosis, "evidence": tuple(diagnosis["evidence"])})
        return CellResult(**found)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def load_artifact_names(path: Path) -> list[str] | None:
    """None if the file does not say which artifacts the cell left."""
    try:
        return list(map(str, json.loads(path.read_bytes())["artifacts"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _as_text(metrics: tuple[tuple[str, float], ...]) -> list[tuple[str, str]]:
    """JSON has no NaN."""
    return [(name, str(value)) for name, value in metrics]


def _as_numbers(metrics: list[list[str]]) -> tuple[tuple[str, float], ...]:
    return tuple((name, float(value)) for name, value in metrics)


def _case(found: dict[str, Any]) -> Case:
    return Case(**{**found, "outcome": Outcome(found["outcome"]), "metrics": _as_numbers(found["metrics"])})


def _gate(found: dict[str, Any]) -> Gate:
    found |= {key: Margin(**found[key]) for key in ("tolerance", "drift") if found[key]}
    if isinstance(found["baseline"], list):
        found["baseline"] = tuple(map(tuple, found["baseline"]))
    return Gate(**found)

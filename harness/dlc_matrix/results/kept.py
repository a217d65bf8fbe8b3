"""A cell's whole result as a file, for --resume."""

import dataclasses
import json
from pathlib import Path

from dlc_matrix.matrix.deviation import Deviation
from dlc_matrix.results.model import Case, CellResult, Outcome, Reason, Status

FORMAT = 1


def render_kept(result: CellResult) -> str:
    document = dataclasses.asdict(result)
    for case in document["cases"]:
        case["metrics"] = [(name, str(value)) for name, value in case["metrics"]]  # JSON has no NaN
    return json.dumps({"format": FORMAT, **document}) + "\n"


def read_kept(path: Path) -> CellResult | None:
    """None if it is absent, damaged or from a later release: the cell then runs again."""
    try:
        found = json.loads(path.read_bytes())
        if found.pop("format") != FORMAT:
            return None
        for case in found["cases"]:
            case |= {"outcome": Outcome(case["outcome"]), "metrics": tuple((n, float(v)) for n, v in case["metrics"])}
        found |= {key: tuple(found[key]) for key in ("ignored_bounds", "gpus")}
        found |= {"status": Status(found["status"]), "reason": Reason(**found["reason"])}
        found["deviations"] = tuple(Deviation(**one) for one in found["deviations"])
        found["cases"] = tuple(Case(**case) for case in found["cases"])
        return CellResult(**found)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None

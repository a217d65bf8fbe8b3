"""The sentences about models whose outputs differ, which all the reports share."""

from dlc_matrix.analysis.model_outputs import Divergence, Origin, OutputDifference
from dlc_matrix.util.text import join_names

_MAX_CELLS = 4


def describe_divergence(divergence: Divergence) -> str:
    cells = list(divergence.cells[:_MAX_CELLS])
    if len(divergence.cells) > _MAX_CELLS:
        cells.append(f"{len(divergence.cells) - _MAX_CELLS} more cells")
    return f"In {join_names(cells)}, compared with {divergence.baseline}, {describe_difference(divergence.first)}"


def describe_difference(found: OutputDifference) -> str:
    call = f", in its call {found.call}" if found.call > 1 else ""
    size = "in its size or its NaN and infinite values"
    if found.difference is not None:
        size = f"by about {found.difference:g} of its norm"
    return f"the first output that differs is that of {found.module} ({found.type}){call}, {size}; {_explain(found)}"


def _explain(found: OutputDifference) -> str:
    match found.origin:
        case Origin.PARAMETERS:
            return "its parameters differ too"
        case Origin.INPUT:
            return (
                f"its input already differs, so the change is in {found.caller or 'the code that calls it'} or earlier"
            )
        case Origin.MODULE:
            return "its first input is the same"
        case Origin.UNKNOWN:
            return "its input was not recorded"

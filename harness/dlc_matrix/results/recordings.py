"""What the `record_model` fixture recorded. The field names are keys of result.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TensorSummary:
    shape: tuple[int, ...]
    dtype: str
    # These treat NaN and infinite elements as zero.
    total: float
    norm: float
    sketch: tuple[float, ...]  # a count sketch of the elements
    non_finite: int


@dataclass(frozen=True)
class ModuleCall:
    module: str  # its path in the model, which is "" for the model itself
    type: str
    depth: int  # the number of calls that were running around this one
    inputs: tuple[TensorSummary, ...]  # the first positional tensor, if there is one
    outputs: tuple[TensorSummary, ...]
    parameters: Mapping[str, TensorSummary] = field(default_factory=dict)  # its own, at its first call


@dataclass(frozen=True)
class ModelRecording:
    name: str
    calls: tuple[ModuleCall, ...]  # in the order in which they returned
    tolerance: float | None = None  # None means that it follows from the tensors' precision
    truncated: bool = False  # whether there were more calls than are kept

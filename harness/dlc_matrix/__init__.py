"""Run a GPU test suite across framework, CUDA and transformers versions.

The names in `__all__` are the Python API, which docs/reference/api.md describes. The submodules are internal.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = [
    "Cancellation",
    "CancelledError",
    "CellError",
    "CellReport",
    "ExitCode",
    "MatrixError",
    "Metric",
    "PlannedCell",
    "Results",
    "Status",
    "UsageError",
    "__version__",
    "load_results",
    "plan",
    "run",
]

if TYPE_CHECKING:
    from dlc_matrix.api import CellReport, Metric, PlannedCell, Results, load_results, plan, run
    from dlc_matrix.errors import CancelledError, CellError, ExitCode, MatrixError, UsageError
    from dlc_matrix.results.model import Status
    from dlc_matrix.util.concurrency import Cancellation
else:

    def __getattr__(name: str) -> object:
        """Import the API on first use, because the command line and the pytest plugin import this package too."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("dlc_matrix.api"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

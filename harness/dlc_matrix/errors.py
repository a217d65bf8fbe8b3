"""The errors that are shown to users. Any other exception is a bug, and is shown with its traceback."""

from collections.abc import Sequence
from enum import IntEnum

from dlc_matrix.reasons import ReasonCode

# The fix that several error messages suggest.
ALLOW_SUBSTITUTES = "set substitutes = true (which --strict turns off)"


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    NOT_RUN = 3
    CANCELLED = 130


class UsageError(Exception):
    """The command, the matrix or the lock is invalid, so nothing runs."""


class NothingSelectedError(UsageError):
    """The command names no cell, and the matrix selects none by default."""


class MatrixError(UsageError):
    """Lists every mistake that was found in a matrix file."""

    def __init__(self, mistakes: Sequence[str]) -> None:
        super().__init__("\n".join(mistakes))
        self.mistakes = tuple(mistakes)


class CellError(Exception):
    """Stops one cell while the others continue. `code` is the stable `reason.code` of results.json."""

    exit_code = ExitCode.NOT_RUN

    def __init__(self, code: ReasonCode, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


class HostError(CellError):
    """This machine cannot run the cell, although another machine might."""


class BuildError(CellError):
    """The cell's packages or image are broken, and would be on any machine."""

    exit_code = ExitCode.FAILED


class CancelledError(CellError):
    exit_code = ExitCode.CANCELLED

    def __init__(self) -> None:
        super().__init__(ReasonCode.CANCELLED, "the run was cancelled before this cell finished")

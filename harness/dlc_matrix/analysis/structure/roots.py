"""Tells the exception that caused a failure from those that were handled and those that only report it."""

import re
from dataclasses import dataclass
from functools import cached_property

from dlc_matrix.analysis.structure.frames import Frame, find_raising_frame
from dlc_matrix.analysis.structure.tracebacks import RaisedException

# Code often tries something, catches one of these and goes another way.
_PROBES = (
    "ImportError",
    "ModuleNotFoundError",
    "AttributeError",
    "KeyError",
    "IndexError",
    "StopIteration",
    "FileNotFoundError",
    "PackageNotFoundError",
    "TypeError",
    "ValueError",
    "Empty",
)
# These say only that another process, rank or task failed.
_CONSEQUENCE = re.compile(
    r"(?:ChildFailedError|CalledProcessError|ProcessRaisedException|ProcessExitedException|SignalException|\w*ExceptionGroup"
    r"|BrokenPipeError|BrokenProcessPool|EOFError|ConnectionResetError|CancelledError|EngineDeadError|SystemExit"
    r"|\w*RemoteTraceback|ActorDiedError|RayActorError|MetadataGenerationFailed|InstallationSubprocessError)\b"
    r"|.*(?:Connection (?:closed|reset) by|[Ss]ee (?:the )?root cause above|See stack trace|exited unexpectedly"
    r"|Command errored out|remote process exited|Engine process failed to start"
    r"|Error compiling objects|failed with exit (?:code|status))"
)
# NumPy prints the first with a traceback and carries on. The user caused the second.
_HARMLESS = re.compile(
    r"AttributeError: _ARRAY_API not found|KeyboardInterrupt|SystemExit(?:: 0)?$|(?:Skipped|XFailed)\b"
)
_ASSERTION_HELPER = re.compile(r"/testing[/_.]|/_testing/|/unittest/|/mock\.py")


@dataclass(frozen=True)
class Chain:
    """A chain of exceptions, divided at its root."""

    handled: tuple[RaisedException, ...]  # those that the program recovered from
    failing: tuple[RaisedException, ...]  # the root, and then those that it led to

    @property
    def root(self) -> RaisedException:
        return self.failing[0]

    @property
    def last(self) -> RaisedException:
        return self.failing[-1]

    @cached_property
    def frames(self) -> list[Frame]:
        """The whole stack at the root. Its own traceback reaches only as far out as the frame that caught it."""
        outer = [frame for raised in reversed(self.failing[1:]) for frame in raised.frames]
        return [*outer, *self.root.frames]

    @property
    def is_harmless(self) -> bool:
        return bool(_HARMLESS.match(self.last.lines[0]))

    @property
    def is_consequence(self) -> bool:
        return _is_consequence(self.root)

    @property
    def is_failed_check(self) -> bool:
        """Whether this is an assertion of the user's own, which needs no diagnosis."""
        if self.root.name not in ("AssertionError", "Failed"):
            return False
        frame = find_raising_frame([frame for frame in self.root.frames if not _ASSERTION_HELPER.search(frame.path)])
        return not frame or frame.is_own


def divide_chain(last: RaisedException) -> Chain:
    exceptions = [last]
    while previous := exceptions[0].previous:
        exceptions.insert(0, previous)
    root = len(exceptions) - 1
    while root and _led_to(exceptions[root - 1], exceptions[root]):
        root -= 1
    # A failed child process says less than the exception that reports what it was for.
    while root < len(exceptions) - 1 and _is_consequence(exceptions[root]):
        root += 1
    return Chain(tuple(exceptions[:root]), tuple(exceptions[root:]))


def _is_consequence(raised: RaisedException) -> bool:
    return bool(_CONSEQUENCE.match(f"{raised.name}: {raised.message}"))


def _led_to(earlier: RaisedException, later: RaisedException) -> bool:
    if later.direct:
        return True
    # The handler itself raised the later one, to report the earlier one in other words.
    if later.frames and later.frames[-1].source.startswith("raise") and _was_caught_in_file(earlier, later.frames[-1]):
        return True
    if earlier.message and earlier.message in later.message:
        return True
    # A probe fails in the function that catches it. An error from further in was not foreseen.
    depth = sum(not (frame.only_forwards or frame.function.startswith("__get")) for frame in earlier.frames)
    return earlier.name not in _PROBES or depth > 1


def _was_caught_in_file(earlier: RaisedException, frame: Frame) -> bool:
    return not earlier.frames or earlier.frames[0].path == frame.path

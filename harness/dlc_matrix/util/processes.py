"""Runs child processes, streaming their output and stopping them if the command is cancelled."""

import collections
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.util.concurrency import Cancellation

_MAX_OUTPUT_LINES = 200


@dataclass(frozen=True)
class ProcessResult:
    code: int
    output: str  # the last lines of stdout and stderr, interleaved


def run_process(
    command: Sequence[str],
    cancellation: Cancellation,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    on_line: Callable[[str], None] | None = None,
    stop_signal: signal.Signals = signal.SIGTERM,
) -> ProcessResult:
    cancellation.check()
    lines: collections.deque[str] = collections.deque(maxlen=_MAX_OUTPUT_LINES)
    with subprocess.Popen(
        command,
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        # In its own session the child does not receive Ctrl-C, so a cancellation is never mistaken for its failure.
        start_new_session=True,
    ) as process:

        def stop() -> None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, stop_signal)

        with cancellation.stopping(stop):
            for line in process.stdout or ():
                lines.append(line)
                if on_line:
                    on_line(line.rstrip("\n"))
    cancellation.check()
    return ProcessResult(process.returncode, "".join(lines))

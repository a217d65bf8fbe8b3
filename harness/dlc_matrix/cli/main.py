"""The entry point: signals, and the one place where errors become messages and exit codes."""

import contextlib
import gc
import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

from dlc_matrix.cli.arguments import out_of_refused_run, parse
from dlc_matrix.cli.inert import inert_output
from dlc_matrix.errors import CellError, ExitCode, MatrixError, UsageError
from dlc_matrix.util.concurrency import Cancellation


def main(words: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Start-up makes many objects and frees none, so searching them for garbage would be a sixth of its time.
    gc.set_threshold(100_000)
    cancellation = Cancellation()
    with _cancelled_by_signals(cancellation), inert_output():
        code = _dispatch(sys.argv[1:] if words is None else words, cancellation)
    if cancellation.requested:
        # A thread may be stuck in a call to the engine, and Python would wait for it.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(ExitCode.CANCELLED)
    return code


def _dispatch(words: Sequence[str], cancellation: Cancellation) -> int:
    if list(words[:1]) == ["__complete"]:
        from dlc_matrix.cli.completion import completions

        print("".join(f"{word}\n" for word in completions(words[1:])), end="")
        return ExitCode.OK
    try:
        arguments = _parse(words)
        from dlc_matrix.cli.commands import execute

        code = execute(arguments, cancellation)
        sys.stdout.flush()
    except UsageError as error:
        return _fail(error.mistakes if isinstance(error, MatrixError) else [str(error)], ExitCode.USAGE)
    except CellError as problem:
        return _fail([problem.message], problem.exit_code)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _fail([f"this machine refused: {error}"], ExitCode.NOT_RUN)
    return code


def _parse(words: Sequence[str]) -> Namespace:
    try:
        return parse(words)
    except UsageError:
        if out := out_of_refused_run(words):
            from dlc_matrix.reports.directory import ReportDirectory
            from dlc_matrix.workflows.stale_reports import record_refusal

            # Without the message, which may quote a secret from the command line.
            record_refusal(ReportDirectory(out), UsageError("its arguments are wrong"))
        raise


def _fail(messages: Sequence[str], code: ExitCode) -> int:
    for message in messages:
        print(f"error: {message}", file=sys.stderr)
    return code


@contextlib.contextmanager
def _cancelled_by_signals(cancellation: Cancellation) -> Iterator[None]:
    # A second signal changes nothing: under tox, one Ctrl-C arrives twice.
    wanted = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is not signal.SIG_IGN]
    earlier = {number: signal.signal(number, lambda *_: cancellation.request()) for number in wanted}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)

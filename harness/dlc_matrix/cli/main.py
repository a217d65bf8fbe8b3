"""The entry point. It handles signals, and is the one place where errors become messages and exit codes."""

import atexit
import contextlib
import gc
import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

from dlc_matrix.cli.arguments import find_out_of_refused_run, parse
from dlc_matrix.cli.commands import load_command
from dlc_matrix.cli.github import escape_workflow_commands
from dlc_matrix.errors import CellError, ExitCode, MatrixError, UsageError
from dlc_matrix.util.concurrency import Cancellation


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Start-up creates many objects and frees none. With the default threshold, garbage collection takes a sixth of it.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # The collections at exit would take a tenth of a second.
    cancellation = Cancellation()
    with _cancel_on_signals(cancellation), escape_workflow_commands():
        code = _dispatch(sys.argv[1:] if argv is None else argv, cancellation)
    if cancellation.requested:
        # Exit at once, because a normal exit would wait for any thread that is stuck in a call to the engine.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(ExitCode.CANCELLED)
    return code


def _dispatch(argv: Sequence[str], cancellation: Cancellation) -> int:
    if list(argv[:1]) == ["__complete"]:
        from dlc_matrix.cli.completion import list_completions

        print("".join(f"{word}\n" for word in list_completions(argv[1:])), end="")
        return ExitCode.OK
    try:
        arguments = _parse(argv)
        code = load_command(arguments.command).execute(arguments, cancellation)
        sys.stdout.flush()
    except UsageError as error:
        return _fail(error.mistakes if isinstance(error, MatrixError) else [str(error)], ExitCode.USAGE)
    except CellError as error:
        return _fail([error.message], error.exit_code)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # otherwise the flush at exit fails too
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _fail([f"operating system error: {error}"], ExitCode.NOT_RUN)
    return code


def _parse(argv: Sequence[str]) -> Namespace:
    try:
        return parse(argv)
    except UsageError:
        if out := find_out_of_refused_run(argv):
            from dlc_matrix.reports.directory import ReportDirectory
            from dlc_matrix.workflows.stale_reports import record_refusal

            # The real message is not stored, because it may quote a secret from the command line.
            record_refusal(ReportDirectory(out), UsageError("its arguments are wrong"))
        raise


def _fail(messages: Sequence[str], code: ExitCode) -> int:
    for message in messages:
        print(f"error: {message}", file=sys.stderr)
    return code


@contextlib.contextmanager
def _cancel_on_signals(cancellation: Cancellation) -> Iterator[None]:
    # A second signal does not force an exit, because under tox one Ctrl-C arrives twice.
    wanted = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is not signal.SIG_IGN]

    def cancel(number: int, frame: object) -> None:
        cancellation.request(hangup=number == signal.SIGHUP)

    previous = {number: signal.signal(number, cancel) for number in wanted}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

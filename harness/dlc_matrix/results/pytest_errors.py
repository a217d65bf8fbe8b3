"""Finds out from pytest's output why it stopped. A plugin cannot do this, as many errors occur before it loads."""

import re

from dlc_matrix.results.events import PytestProcess
from dlc_matrix.util.text import strip_colours
from dlc_matrix.util.tracebacks import find_last_exception

_USAGE_ERROR, _UNCAUGHT = 4, 1
_INTERNAL = "INTERNALERROR> "
# Only a traceback that ended `python -m pytest` has this frame. Any other was printed by a test or a warning.
_OUTERMOST_FRAME = ", in _run_module_as_main"
_MAX_LINES, _MAX_SUMMARY_LENGTH = 40, 400


def find_pytest_error(process: PytestProcess) -> str | None:
    """Return a line with the exception or usage error followed by the end of the output, or None."""
    lines = strip_colours(process.output).strip().splitlines()
    # The exit code does not show an internal error in an xdist worker.
    if internal := [line.removeprefix(_INTERNAL) for line in lines if line.startswith(_INTERNAL)]:
        lines, summary = internal, _find_exception(internal)
    elif process.exit_code == _USAGE_ERROR:
        summary = _find_usage_error(lines)
    elif process.exit_code == _UNCAUGHT and lines and not process.session_started:
        summary = _find_exception(lines) or lines[-1]  # sys.exit() in conftest.py leaves only its message
    elif process.exit_code == _UNCAUGHT and _OUTERMOST_FRAME in process.output:
        summary = _find_exception(lines)
    else:
        return None
    return "\n".join([summary[:_MAX_SUMMARY_LENGTH], *lines[-_MAX_LINES:]]) if summary else None


def find_coverage_failure(launch: PytestProcess) -> str | None:
    """Return pytest-cov's message if the total is below `--cov-fail-under`. A long report can push out the first."""
    pattern = r"^(?:ERROR: (Coverage failure: .+)|FAIL (Required test coverage of .+))"
    found = re.search(pattern, strip_colours(launch.output), re.MULTILINE)
    return (found[1] or found[2]).strip() if found else None


def _find_exception(lines: list[str]) -> str | None:
    raised = find_last_exception("\n".join(lines))
    return str(raised) if raised else None


def _find_usage_error(lines: list[str]) -> str | None:
    """Return the usage error. pytest uses the same exit code when it cannot import a conftest.py."""
    last = max((number for number, line in enumerate(lines) if line.startswith(("ERROR: ", "E "))), default=None)
    if last is None:
        return None
    if lines[last].startswith("E "):
        return _find_exception(lines) or lines[last].removeprefix("E ").strip()
    text = "\n".join(lines[last:]).removeprefix("ERROR: ")
    if text.startswith("usage: ") and (error := re.search(r": error: (.+)", text)):
        file = re.search(r"^\s*inifile: (?!None$)(.+)", text, re.M)
        return f"{error[1]} (the configuration file is {file[1]})" if file else error[1]
    heading, _, trace = text.partition("Traceback (most recent call last):")
    return " ".join([*heading.split(), *filter(None, [_find_exception(trace.splitlines())])])

"""Reads why pytest stopped from the end of its output. A plugin cannot tell, since many errors come before it loads."""

import re

from dlc_matrix.results.events import PytestProcess
from dlc_matrix.util.tracebacks import find_last_exception

_USAGE_ERROR, _UNCAUGHT = 4, 1
_INTERNAL = "INTERNALERROR> "
# Only a traceback that ended `python -m pytest` has this frame. Any other was printed by a test or a warning.
_OUTERMOST_FRAME = ", in _run_module_as_main"
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_SHOWN_LINES, _LONGEST_SUMMARY = 40, 400


def find_pytest_error(launch: PytestProcess) -> str | None:
    """One line with the exception or usage error, and then the end of the output."""
    lines = _COLOURS.sub("", launch.output).strip().splitlines()
    # The exit code does not show an internal error in an xdist worker.
    if internal := [line.removeprefix(_INTERNAL) for line in lines if line.startswith(_INTERNAL)]:
        lines, summary = internal, _find_exception(internal)
    elif launch.exit_code == _USAGE_ERROR:
        summary = _find_usage_error(lines)
    elif launch.exit_code == _UNCAUGHT and lines and not launch.session_began:
        summary = _find_exception(lines) or lines[-1]  # sys.exit() in conftest.py leaves only its message
    elif launch.exit_code == _UNCAUGHT and _OUTERMOST_FRAME in launch.output:
        summary = _find_exception(lines)
    else:
        return None
    return "\n".join([summary[:_LONGEST_SUMMARY], *lines[-_SHOWN_LINES:]]) if summary else None


def _find_exception(lines: list[str]) -> str | None:
    raised = find_last_exception("\n".join(lines))
    return str(raised) if raised else None


def _find_usage_error(lines: list[str]) -> str | None:
    """pytest gives this exit code to a conftest.py that cannot be imported, too."""
    last = max((number for number, line in enumerate(lines) if line.startswith(("ERROR: ", "E "))), default=None)
    if last is None:
        return None
    if lines[last].startswith("E "):
        return _find_exception(lines) or lines[last].removeprefix("E ").strip()
    text = "\n".join(lines[last:]).removeprefix("ERROR: ")
    if text.startswith("usage: ") and (refusal := re.search(r": error: (.+)", text)):
        file = re.search(r"^\s*inifile: (?!None$)(.+)", text, re.M)
        return f"{refusal[1]} (the configuration file is {file[1]})" if file else refusal[1]
    heading, _, trace = text.partition("Traceback (most recent call last):")
    return " ".join([*heading.split(), *filter(None, [_find_exception(trace.splitlines())])])

"""Annotations for GitHub Actions, on the lines that failed."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from dlc_matrix.analysis.causes import Cause, Finding
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.reports.omissions import list_omissions
from dlc_matrix.reports.text import (
    describe_evidence,
    describe_finding,
    format_headline,
    format_title,
    make_printable,
    suggest_commands,
)
from dlc_matrix.results.model import Case

# GitHub shows no more errors for a step, and no more of a message.
MAX_ANNOTATIONS, _MAX_MESSAGE_LENGTH = 10, 4000
_LOCATION = re.compile(
    r'^(?:E +)?(?:(?P<path>[^\s:"]+\.py):(?P<line>\d+):| *File "(?P<quoted>.+)", line (?P<at>\d+))', re.M
)
_IN_CELL = re.compile(r"^/.*?/code/")


def render_annotations(explanation: RunResult, workspace: Path) -> Iterator[str]:
    results = {result.id: result for result in explanation.results}
    # Each cause gets one before any gets two.
    found = sorted(
        ((rank, cause, finding) for cause in explanation.causes for rank, finding in enumerate(cause.findings)),
        key=lambda entry: entry[0],
    )
    root = Path(explanation.metadata.file).parent if explanation.metadata else Path()
    for _, cause, finding in found[:MAX_ANNOTATIONS]:
        level = "warning" if all(results[cell].allowed for cell in finding.cells) else "error"
        place = _find_location(finding.example, root, results[finding.cells[0]].workdir, workspace)
        yield format_command(
            level, _format_message(cause, finding, explanation), title=describe_finding(finding)[:250], **place
        )
    if any(result.deviations for result in explanation.results):
        yield format_command("warning", format_headline(explanation), title="Not all as the matrix asks")
    for omission in list_omissions(explanation):
        yield format_command("notice", omission.message, title="Not everything ran")


def format_command(name: str, message: str, **properties: str) -> str:
    fields = ",".join(
        f"{key}={_escape(value).replace(':', '%3A').replace(',', '%2C')}" for key, value in properties.items()
    )
    return f"::{name} {fields}::{_escape(message[:_MAX_MESSAGE_LENGTH])}"


def _escape(text: str) -> str:
    return make_printable(text).replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _format_message(cause: Cause, finding: Finding, explanation: RunResult) -> str:
    advice = [cause.diagnosis.cause, f"Fix: {cause.diagnosis.fix}"] if cause.diagnosis else []
    commands = [f"{why}: {line}" for why, line in suggest_commands(finding, explanation.metadata).items()]
    cells = f"Cells: {', '.join(finding.cells)}"
    return "\n".join(filter(None, [format_title(cause), *advice, describe_evidence(finding), *commands, cells]))


def _find_location(case: Case, root: Path, workdir: str, workspace: Path) -> dict[str, str]:
    """The deepest line of the traceback that is in the repository; failing that, the test's file."""
    frames = [(one["path"] or one["quoted"], one["line"] or one["at"]) for one in _LOCATION.finditer(case.text)]
    for path, line in [*reversed(frames), (case.id.partition("::")[0], "")]:
        inner = _IN_CELL.sub("", path) if path.startswith("/") else str(PurePosixPath(workdir, path))
        file = Path(os.path.normpath((root / inner).absolute()))
        if file.is_relative_to(workspace) and os.path.isfile(file):  # noqa: PTH113, as Path's raises for a long name
            return {"file": file.relative_to(workspace).as_posix(), **({"line": line} if line else {})}
    return {}

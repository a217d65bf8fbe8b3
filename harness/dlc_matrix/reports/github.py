"""Renders GitHub Actions annotations that point at the failing lines."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from dlc_matrix.analysis.causes import Cause, Finding
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.reports.omissions import list_omissions
from dlc_matrix.reports.text import describe_evidence, describe_finding, format_headline, format_title, suggest_commands
from dlc_matrix.results.model import Case
from dlc_matrix.util.text import make_printable

# GitHub's limits on the number of annotations for a step, and on the length of a message.
MAX_ANNOTATIONS, _MAX_MESSAGE_LENGTH = 10, 4000
_LOCATION = re.compile(
    r'^(?:E +)?(?:(?P<path>[^\s:"]+\.py):(?P<line>\d+):| *File "(?P<quoted>.+)", line (?P<at>\d+))', re.M
)
_CELL_CODE_PREFIX = re.compile(r"^/.*?/code/")


def render_annotations(run: RunResult, workspace: Path) -> Iterator[str]:
    results = {result.id: result for result in run.results}
    # Every cause gets one annotation before any cause gets a second.
    found = sorted(
        ((rank, cause, finding) for cause in run.causes for rank, finding in enumerate(cause.findings)),
        key=lambda entry: entry[0],
    )
    root = Path(run.metadata.file).parent if run.metadata else Path()
    for _, cause, finding in found[:MAX_ANNOTATIONS]:
        level = "warning" if all(results[cell].allowed for cell in finding.cells) else "error"
        location = _find_location(finding.example, root, results[finding.cells[0]].workdir, workspace)
        yield format_command(
            level, _format_message(cause, finding, run), title=describe_finding(finding)[:250], **location
        )
    if any(result.deviations for result in run.results):
        yield format_command("warning", format_headline(run), title="Some cells deviate from the matrix")
    for omission in list_omissions(run):
        yield format_command("notice", omission.message, title="Not everything ran")


def format_command(name: str, message: str, **properties: str) -> str:
    fields = ",".join(
        f"{key}={_escape(value).replace(':', '%3A').replace(',', '%2C')}" for key, value in properties.items()
    )
    return f"::{name} {fields}::{_escape(message[:_MAX_MESSAGE_LENGTH])}"


def _escape(text: str) -> str:
    return make_printable(text).replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _format_message(cause: Cause, finding: Finding, run: RunResult) -> str:
    found = cause.diagnosis
    advice = [f"{found.cause} ({found.confidence})", f"Fix: {found.fix}"] if found else []
    commands = [f"{purpose}: {line}" for purpose, line in suggest_commands(finding, run.metadata).items()]
    cells = f"Cells: {', '.join(finding.cells)}"
    return "\n".join(filter(None, [format_title(cause), *advice, describe_evidence(finding), *commands, cells]))


def _find_location(case: Case, root: Path, workdir: str, workspace: Path) -> dict[str, str]:
    """Return the deepest line of the traceback that is in the repository, or else the test's file."""
    frames = [
        (match["path"] or match["quoted"], match["line"] or match["at"]) for match in _LOCATION.finditer(case.text)
    ]
    for path, line in [*reversed(frames), (case.id.partition("::")[0], "")]:
        relative = _CELL_CODE_PREFIX.sub("", path) if path.startswith("/") else str(PurePosixPath(workdir, path))
        file = Path(os.path.normpath((root / relative).absolute()))
        if file.is_relative_to(workspace) and os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises on long names)
            return {"file": file.relative_to(workspace).as_posix(), **({"line": line} if line else {})}
    return {}

"""Writes a first matrix, a tox environment and a GitHub Actions workflow for a repository."""

import dataclasses
import os
import shlex
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from rich.filesize import decimal

from dlc_matrix.errors import CellError, UsageError
from dlc_matrix.host.network import Network
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.projects.declarations import Declarations
from dlc_matrix.projects.model import ProjectError
from dlc_matrix.starting.code import read_code
from dlc_matrix.starting.survey import survey_project
from dlc_matrix.starting.templates import add_to_tox, get_own_requirement, render_github_files
from dlc_matrix.starting.trial import Outcome, Trial
from dlc_matrix.starting.versions import draft_matrix
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.files import write_atomically
from dlc_matrix.util.text import first_line, pluralize


def init(
    file: Path, settings: Mapping[str, object], cancellation: Cancellation, *, github: bool = False
) -> Iterator[str]:
    """Write the files, and yield the lines to print. `settings` are those given on the command line."""
    workflow = render_github_files(file) if github else {}
    for path in filter(Path.exists, workflow):
        raise UsageError(f"{path} exists, and init overwrites nothing; remove it to get this release's")
    outcomes: dict[str, Outcome] = {}
    if not (github and file.exists() and not settings):
        text, warnings, outcomes = _draft_matrix(file, settings, cancellation)
        yield from _write_matrix(file, text)
        yield from _describe_cells(outcomes)
        yield from (f"warning: {warning}" for warning in warnings)
    for path, text in workflow.items():
        write_atomically(path, text)
        yield f"wrote {os.path.relpath(path)}"
    if any("file://" in text for text in workflow.values()):
        yield "warning: the workflow's DLC_MATRIX is a path on this machine; name dlc-matrix's git URL there"
    yield _describe_next_step(file, outcomes)
    if github:
        yield (
            "then: commit these files and the lock; the workflow runs with --strict, so it uses no substitutes, "
            "and cells with GPUs need a self-hosted runner"
        )


def _draft_matrix(
    file: Path, settings: Mapping[str, object], cancellation: Cancellation
) -> tuple[str, list[str], dict[str, Outcome]]:
    root = file.absolute().parent
    if os.path.lexists(file):
        raise UsageError(f"{file} exists, and init overwrites nothing; edit it, or name another with -f FILE")
    if not root.is_dir():
        raise UsageError(f"there is no directory {file.parent}; the matrix goes at the top of the code under test")
    network = cache(lambda: Network.from_environment(root))
    declarations = Declarations(root, network, cancellation)
    trial = Trial(str(file), declarations, network, cancellation)
    try:
        draft, warnings = draft_matrix(survey_project(root, read_code(root), declarations), trial)
    except ProjectError as error:
        raise UsageError(error.message) from None
    draft = dataclasses.replace(draft, settings={**draft.settings, **settings})
    return draft.render(), warnings, trial.lock_all(draft)


def _write_matrix(file: Path, text: str) -> Iterator[str]:
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}; name another place with -f FILE") from None
    yield f"wrote {file}:\n\n{text}"
    try:
        yield add_to_tox(file.absolute().parent, file.name)
    except (ProjectError, OSError, ValueError) as error:
        yield f"warning: no tox environment was added: {error}"
        return
    if "file://" in get_own_requirement():
        yield "warning: tox would install dlc-matrix from a local path; before you commit, put its git URL in deps"


def _describe_cells(outcomes: Mapping[str, Outcome]) -> Iterator[str]:
    locked = {cell_id: outcome for cell_id, outcome in outcomes.items() if isinstance(outcome, LockedCell)}
    if locked:
        yield f"{len(locked)} of {pluralize(len(outcomes), 'cell')} can be locked:"
    varied = {name for one in locked.values() for name in one.cell.packages if name in one.cell.named}
    for cell_id, one in locked.items():
        names = [name for name in one.versions if name in varied or name == one.cell.framework]
        versions = [f"Python {one.cell.python}", *(f"{name} {one.versions[name]}" for name in names)]
        yield f"  {cell_id}: {', '.join(versions)}"
    yield from (f"warning: {text}" for text in dict.fromkeys(text for one in locked.values() for text in one.warnings))
    cells_by_error: dict[str, list[str]] = {}
    for cell_id, outcome in outcomes.items():
        if isinstance(outcome, CellError):
            cells_by_error.setdefault(first_line(outcome.message), []).append(cell_id)
    for error, ids in cells_by_error.items():
        cells = "no cell could be locked" if len(ids) == len(outcomes) else f"{', '.join(ids)} could not be locked"
        yield f"warning: {cells}: {error}"


def _describe_next_step(file: Path, outcomes: Mapping[str, Outcome]) -> str:
    option = "" if file == Path("matrix.toml") else f" -f {shlex.quote(str(file))}"
    locked = [outcome for outcome in outcomes.values() if isinstance(outcome, LockedCell)]
    if len(locked) < len(outcomes):
        return f"next: `dlc-matrix lock{option}` shows the whole error, and `dlc-matrix run{option}` runs the matrix"
    # Cells share a download where they use the same file.
    sizes = {(pin.name, pin.version, *pin.files.values()): pin.size for one in locked for pin in one.pins}
    total, download = sum(filter(None, sizes.values())), ""
    if total:
        download = (
            f", and first downloads {'about' if all(sizes.values()) else 'at least'} {decimal(total)} of packages"
        )
    elif sizes:
        download = f", and first downloads {pluralize(len(sizes), 'package')}, whose sizes the index does not give"
    return f"next: `dlc-matrix run{option}` runs the matrix{download}"

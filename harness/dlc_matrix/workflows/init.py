"""The `init` command."""

import os
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from dlc_matrix.errors import UsageError
from dlc_matrix.host.network import Network
from dlc_matrix.projects.declarations import Declarations
from dlc_matrix.projects.model import Undeclared
from dlc_matrix.starting.files import matrix_text, tox_environment, tox_file
from dlc_matrix.starting.github import github_files
from dlc_matrix.starting.survey import survey
from dlc_matrix.starting.versions import axes_for
from dlc_matrix.support.cancellation import Cancellation
from dlc_matrix.support.files import write_atomically


def init(file: Path, asked: Mapping[str, object], cancellation: Cancellation, *, github: bool = False) -> Iterator[str]:
    """Writes the files, and says what it did. `asked` holds the settings from the command line."""
    workflow = github_files(file) if github else {}
    for path in filter(Path.exists, workflow):
        raise UsageError(f"{path} exists, and init overwrites nothing; remove it to get this release's")
    if not (github and file.exists() and not asked):
        yield from _matrix(file, asked, cancellation)
    for path, text in workflow.items():
        write_atomically(path, text)
        yield f"wrote {os.path.relpath(path)}"
    if any("file://" in text for text in workflow.values()):
        yield "warning: the workflow's DLC_MATRIX is a folder of this machine; name dlc-matrix's git URL there"
    yield "next: `dlc-matrix doctor` checks this host, and `dlc-matrix run` runs the matrix"


def _matrix(file: Path, asked: Mapping[str, object], cancellation: Cancellation) -> Iterator[str]:
    root = file.absolute().parent
    if file.exists():
        raise UsageError(f"{file} exists, and init overwrites nothing; edit it, or name another with -f FILE")
    if not root.is_dir():
        raise UsageError(f"there is no folder {file.parent}; the matrix goes at the top of the code under test")
    try:
        found = survey(root, Declarations(root, cache(lambda: Network.of_this_machine(root)), cancellation))
    except Undeclared as problem:
        raise UsageError(problem.message) from None
    axes, notes = axes_for(found.needs, found.python)
    text = matrix_text({**found.settings, **asked}, axes, notes)
    with file.open("x", encoding="utf-8") as stream:
        stream.write(text)
    yield f"wrote {file}:\n\n{text}"
    yield from (f"warning: {note}" for note in found.notes)
    environment = tox_environment(file.name)
    yield _add_to_tox(tox_file(root), environment)
    if "file://" in environment:
        yield "warning: its deps name a folder of this machine; before you commit it, name dlc-matrix's git URL there"


def _add_to_tox(path: Path, environment: str) -> str:
    before = path.read_bytes() if path.exists() else b""
    if b"testenv:matrix]" in before or b"env.matrix]" in before:
        return f"{path.name} has a matrix environment already"
    if path.suffix == ".toml":
        return f"tox is set up in {path.name}, which init leaves alone; add the like of this to it:\n\n{environment}"
    text = ("\n" * (1 + (not before.endswith(b"\n"))) if before else "") + environment
    with path.open("a", encoding="utf-8", newline="\r\n" if b"\r\n" in before else "\n") as stream:
        stream.write(text)
    return f"{'added the environment `matrix` to' if before else 'wrote'} {path.name}"

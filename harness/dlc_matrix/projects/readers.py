"""The ordered list of readers that `init` and `lock` share. A new format adds a module and an entry here."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from dlc_matrix.projects import conda, hatch, pdm, pipenv, pixi, poetry, pyproject, requirement_files, tox
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import read_text, report_malformed
from dlc_matrix.projects.model import ProjectError, Source
from dlc_matrix.util.text import suggest_choice


class Reader(Protocol):
    def find(self, root: Path) -> Iterable[Source]:
        """Yield the entries that this reader could read in the repository."""

    def read(self, collector: Collector, path: Path, selector: str) -> bool:
        """Read an entry. If it is not in this reader's format, add nothing and return False."""


# Readers are tried in this order. If two tools have a group with the same name, the later one needs a prefix, as in
# "pyproject.toml:hatch.test".
READERS: dict[str, Reader] = {
    "standard": pyproject,
    "poetry": poetry,
    "hatch": hatch,
    "pdm": pdm,
    "tox": tox,
    "pip": requirement_files,
    "pipenv": pipenv,
    "conda": conda,
    "pixi": pixi,
}


def split_entry(entry: str) -> tuple[str, str]:
    """Split an entry into its file and its selector, which is "", a name, or extras in brackets."""
    if found := re.fullmatch(r"(.*\.toml)\s*(\[.*\])", entry):
        return found[1], found[2]
    file, _, selector = entry.partition(":")
    return file, selector


def find_sources(root: Path) -> list[Source]:
    """Return every value that `requirements` could take in this repository, in the order of the readers."""
    found: dict[str, Source] = {}
    for tool, reader in READERS.items():
        # A broken file of one tool does not hide the others. It is reported when an entry names it.
        with contextlib.suppress(ProjectError), report_malformed(tool):
            for source in reader.find(root):
                entry = source.entry.replace(":", f":{tool}.", 1) if source.entry in found else source.entry
                found.setdefault(entry, source._replace(entry=entry))
    return list(found.values())


def read_entry(collector: Collector, entry: str) -> None:
    file, selector = split_entry(entry)
    path = collector.root / file
    read_text(collector.root, path)  # This reports a missing file.
    # pip's reader accepts any file, so it is tried last.
    attempts = [(READERS[tool], selector) for tool in sorted(READERS, key=lambda tool: tool == "pip")]
    tool, dot, name = selector.partition(".")
    if dot and tool in READERS:
        attempts.append((READERS[tool], name))
    with report_malformed(entry):
        if any(reader.read(collector, path, name) for reader, name in attempts):
            return
    entries = (
        str(Path(file).with_name(source.entry)) for source in find_sources(path.parent) if "/" not in source.entry
    )
    known = [other for other in entries if split_entry(other)[0] == file]
    fix = suggest_choice(entry, known) if known else f"{file} declares none"
    raise ProjectError(f'requirements names "{entry}", which is not a dependency group or environment; {fix}')

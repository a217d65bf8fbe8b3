"""The code under test: the files that git tracks or does not ignore, as they are when the run starts."""

import glob
import os
import stat
import subprocess
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dlc_matrix.errors import UsageError
from dlc_matrix.host.history import history_of

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MOST_BYTES = 4 * 2**30
MOST_FILES = 250_000
# Left out where there is no git to ask.
_CLUTTER = (".git", ".hg", ".tox/", ".nox/", "__pycache__/", ".*_cache/", "node_modules/")


@dataclass(frozen=True)
class Contents:
    """Paths are relative to the code's folder."""

    ignored: tuple[str, ...]
    # Ignored, and taken all the same.
    copied: tuple[str, ...] = ()
    history: bool = False


def contents_of(root: Path, outputs: Sequence[Path]) -> Contents:
    ignored = _ignored_by_git(root)
    if ignored is None:
        ignored = list(_ignored_by_rules(root, root, [(root, _rules(_CLUTTER))]))
    # tox writes this pointer to its environment after a run (PEP 832), and the usual `.venv/` rule misses a file.
    if (root / ".venv").is_file():
        ignored.append(".venv")
    inside = [path.resolve() for path in outputs if path.resolve().is_relative_to(root.resolve())]
    return Contents(tuple(sorted({*ignored, *(path.relative_to(root.resolve()).as_posix() for path in inside)})))


def matches(root: Path, pattern: str) -> list[str]:
    """A glob of `copy`. Its `**` stays out of hidden folders, such as .tox."""
    return sorted(found.rstrip("/") for found in glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207


def write_snapshot(root: Path, contents: Contents, archive: Path, *, folder: str) -> None:
    """Write a tar archive in which the tree stands under `folder`."""

    def admit(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return None if member.isdev() else member

    try:
        paths = snapshot_paths(root.resolve(), contents)
        with tarfile.open(archive, "w") as tar:
            for path in ["", *paths]:
                tar.add(root.resolve() / path, f"{folder}/{path}", recursive=False, filter=admit)
            if contents.history and (root / ".git").exists():
                with history_of(root) as history:
                    tar.add(history, f"{folder}/.git", filter=admit)
    except (PermissionError, FileNotFoundError) as error:
        raise UsageError(
            f"cannot copy {error.filename}: {error.strerror}; make it readable, or add it to .gitignore"
        ) from None


def snapshot_paths(root: Path, contents: Contents) -> list[str]:
    """Measured before anything is copied, so that a folder of data is refused in a moment."""
    ignored, sizes, total = set(contents.ignored), dict[str, int](), 0
    pending = [(path, False) for path in contents.copied] + [(name.name, True) for name in root.iterdir()]
    while pending:
        path, filtering = pending.pop()
        if filtering and path in ignored:
            continue
        status = (root / path).lstat()
        total += 0 if path in sizes else status.st_size
        sizes[path] = status.st_size
        if total > MOST_BYTES or len(sizes) > MOST_FILES:
            raise _too_big(sizes, by_size=total > MOST_BYTES)
        if stat.S_ISDIR(status.st_mode):
            pending += [(f"{path}/{child.name}", filtering) for child in (root / path).iterdir()]
    return sorted(sizes)


def _too_big(sizes: dict[str, int], *, by_size: bool) -> UsageError:
    weights: Counter[str] = Counter()
    for path, size in sizes.items():
        weights[path.partition("/")[0]] += size if by_size else 1
    limit = f"{MOST_BYTES // 2**30} GiB" if by_size else f"{MOST_FILES:,} files"
    return UsageError(
        f"the code to copy into each cell is over the limit of {limit}, most of it in {weights.most_common(1)[0][0]}; "
        "add that to .gitignore, and give the cells what they need of it with mounts"
    )


def _git(root: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *arguments], cwd=root, capture_output=True, check=False)


def _ignored_by_git(root: Path) -> list[str] | None:
    try:
        listing = _git(root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    except FileNotFoundError:
        return None
    ignored = [os.fsdecode(name).rstrip("/") for name in listing.stdout.split(b"\0") if name]
    # A project inside some other repository's ignored folder is not that repository's to judge.
    if listing.returncode or "." in ignored:
        return None
    tracked = _git(root, "ls-files", "-z", "--stage").stdout.split(b"\0")
    for entry in tracked:
        name = os.fsdecode(entry.partition(b"\t")[2])
        if entry.startswith(b"160000") and (root / name / ".git").exists():  # a submodule
            ignored += [f"{name}/{path}" for path in _ignored_by_git(root / name) or ()]
    return [".git", *ignored]


def _rules(lines: Sequence[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # slow, and only for code that is not in git

    return GitIgnoreSpec.from_lines(lines)


def _ignored_by_rules(root: Path, folder: Path, rules: "list[tuple[Path, GitIgnoreSpec]]") -> Iterator[str]:
    if (own := folder / ".gitignore").is_file():
        lines = own.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        rules = [*rules, (folder, _rules(lines))]
    for path in folder.iterdir() if os.access(folder, os.R_OK) else ():
        is_folder = path.is_dir() and not path.is_symlink()
        slash = "/" if is_folder else ""
        verdicts = [spec.check_file(f"{path.relative_to(top).as_posix()}{slash}").include for top, spec in rules]
        # As in git, the nearest .gitignore that has a say decides.
        ignored = next((verdict for verdict in reversed(verdicts) if verdict is not None), False)
        if ignored or (is_folder and os.access(path / "pyvenv.cfg", os.F_OK)):
            yield path.relative_to(root).as_posix()
        elif is_folder:
            yield from _ignored_by_rules(root, path, rules)

"""The code under test: the files that git tracks or does not ignore, as they are when the run starts."""

import glob
import stat
import tarfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.errors import UsageError
from dlc_matrix.host.history import history_of
from dlc_matrix.host.ignored import find_ignored
from dlc_matrix.host.links import Tree, plan_tree

MOST_BYTES = 4 * 2**30
MOST_FILES = 250_000


@dataclass(frozen=True)
class Contents:
    """Paths are relative to the code's folder."""

    ignored: tuple[str, ...]
    # Ignored, and taken all the same.
    copied: tuple[str, ...] = ()
    history: bool = False
    git_error: str | None = None  # why git could not say which of the ignored paths are tracked


def contents_of(root: Path, outputs: Sequence[Path]) -> Contents:
    """`outputs` are further paths to leave out."""
    found = find_ignored(root)
    ignored = list(found.paths)
    # tox writes this pointer to its environment after a run (PEP 832), and the usual `.venv/` rule misses a file.
    if (root / ".venv").is_file():
        ignored.append(".venv")
    # An output may be a link, and then both the link and its target stay behind.
    real = [real for path in outputs for real in (path.resolve(), path.absolute().parent.resolve() / path.name)]
    inside = [path for path in real if path.is_relative_to(root.resolve())]
    ignored += [path.relative_to(root.resolve()).as_posix() for path in inside]
    return Contents(tuple(sorted(set(ignored))), git_error=found.git_error)


def matches(root: Path, pattern: str) -> list[str]:
    """A glob of `copy`. Its `**` stays out of hidden folders, such as .tox."""
    return sorted(found.rstrip("/") for found in glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207


def tree_of(root: Path, contents: Contents) -> Tree:
    def list_folder(folder: Path) -> list[str] | None:
        try:
            return snapshot_paths(folder, contents_of(folder, []))
        except (UsageError, PermissionError):
            return None

    return plan_tree(root.resolve(), snapshot_paths(root.resolve(), contents), list_folder)


def write_snapshot(root: Path, contents: Contents, archive: Path, *, folder: str) -> Tree:
    """Write a tar archive in which the tree stands under `folder`."""

    def admit(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        member.linkname = tree.retargeted.get(member.name.removeprefix(f"{folder}/"), member.linkname)
        return None if member.isdev() else member

    try:
        tree = tree_of(root, contents)
        with tarfile.open(archive, "w") as tar:
            for name, source in [("", root.resolve()), *sorted(tree.sources.items())]:
                tar.add(source, f"{folder}/{name}", recursive=False, filter=admit)
            if contents.history and (root / ".git").exists():
                with history_of(root) as history:
                    tar.add(history, f"{folder}/.git", filter=admit)
    except (PermissionError, FileNotFoundError) as error:
        raise UsageError(
            f"cannot copy {error.filename}: {error.strerror}; make it readable, or add it to .gitignore"
        ) from None
    return tree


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

"""Copies the code under test: the files that git tracks or does not ignore, as they are when the run starts."""

import contextlib
import glob
import os
import shutil
import stat
import subprocess
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.errors import UsageError
from dlc_matrix.host.ignored import find_ignored
from dlc_matrix.host.links import CopyPlan, plan_copy

MAX_BYTES = 4 * 2**30
MAX_FILES = 250_000


@dataclass(frozen=True)
class SnapshotContents:
    """Paths are relative to the code's folder."""

    ignored: tuple[str, ...]
    # Ignored, and taken all the same.
    copied: tuple[str, ...] = ()
    history: bool = False
    git_error: str | None = None  # why git could not say which of the ignored paths are tracked


def select_contents(root: Path, outputs: Sequence[Path]) -> SnapshotContents:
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
    return SnapshotContents(tuple(sorted(set(ignored))), git_error=found.git_error)


def expand_glob(root: Path, pattern: str) -> list[str]:
    """A glob of `copy`. Its `**` stays out of hidden folders, such as .tox."""
    return sorted(found.rstrip("/") for found in glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207


def plan_snapshot(root: Path, contents: SnapshotContents) -> CopyPlan:
    def list_folder(folder: Path) -> list[str] | None:
        try:
            return list_snapshot_paths(folder, select_contents(folder, []))
        except (UsageError, PermissionError):
            return None

    return plan_copy(root.resolve(), list_snapshot_paths(root.resolve(), contents), list_folder)


def write_snapshot(root: Path, contents: SnapshotContents, archive: Path, *, folder: str) -> CopyPlan:
    """Write a tar archive in which the tree stands under `folder`."""

    def admit(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        member.linkname = tree.retargeted.get(member.name.removeprefix(f"{folder}/"), member.linkname)
        return None if member.isdev() else member

    try:
        tree = plan_snapshot(root, contents)
        with tarfile.open(archive, "w") as tar:
            for name, source in [("", root.resolve()), *sorted(tree.sources.items())]:
                tar.add(source, f"{folder}/{name}", recursive=False, filter=admit)
            if contents.history and (root / ".git").exists():
                with copy_git_history(root) as history:
                    tar.add(history, f"{folder}/.git", filter=admit)
    except (PermissionError, FileNotFoundError) as error:
        raise UsageError(
            f"cannot copy {error.filename}: {error.strerror}; make it readable, or add it to .gitignore"
        ) from None
    return tree


def list_snapshot_paths(root: Path, contents: SnapshotContents) -> list[str]:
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
        if total > MAX_BYTES or len(sizes) > MAX_FILES:
            raise _too_big(sizes, by_size=total > MAX_BYTES)
        if stat.S_ISDIR(status.st_mode):
            pending += [(f"{path}/{child.name}", filtering) for child in (root / path).iterdir()]
    return sorted(sizes)


def _too_big(sizes: dict[str, int], *, by_size: bool) -> UsageError:
    weights: Counter[str] = Counter()
    for path, size in sizes.items():
        weights[path.partition("/")[0]] += size if by_size else 1
    limit = f"{MAX_BYTES // 2**30} GiB" if by_size else f"{MAX_FILES:,} files"
    return UsageError(
        f"the code to copy into each cell is over the limit of {limit}, most of it in {weights.most_common(1)[0][0]}; "
        "add that to .gitignore, and give the cells what they need of it with mounts"
    )


@contextlib.contextmanager
def copy_git_history(root: Path) -> Iterator[Path]:
    """A .git folder, for as long as the context is open."""
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
        copy = Path(scratch)
        _git(copy, "init", "--quiet", "--template=", f"--object-format={_rev_parse(root, '--show-object-format')}")
        if _git(root, "rev-list", "--max-count=1", "--ignore-missing", "HEAD"):  # it has a commit
            _copy_commits(root, copy)
        yield copy / ".git"


def _copy_commits(root: Path, copy: Path) -> None:
    tags = _git(root, "for-each-ref", "--merged=HEAD", "--format=%(objectname) %(refname)", "refs/tags")
    objects = _git(root, "rev-list", "HEAD") + _git(root, "rev-list", "--objects", "--no-object-names", "HEAD^{tree}")
    objects += b"".join(line.split()[0] + b"\n" for line in tags.splitlines())
    _git(root, "pack-objects", "--quiet", str(copy / ".git/objects/pack/pack"), given=objects)
    (copy / ".git/packed-refs").write_bytes(tags)
    (copy / ".git/HEAD").write_text(_rev_parse(root, "HEAD") + "\n")
    if (shallow := root / _rev_parse(root, "--git-path", "shallow")).exists():
        shutil.copy(shallow, copy / ".git")
    _git(copy, "read-tree", "HEAD")


def _rev_parse(root: Path, *question: str) -> str:
    return os.fsdecode(_git(root, "rev-parse", *question).strip())


def _git(folder: Path, *arguments: str, given: bytes = b"") -> bytes:
    # A git hook sets these, and they would turn a command on the copy against the user's repository.
    env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")}
    finished = subprocess.run(["git", *arguments], cwd=folder, env=env, input=given, capture_output=True, check=False)
    if finished.returncode:
        said = finished.stderr.decode(errors="replace").strip()
        raise UsageError(f"the project takes its version from git, which failed; repair the repository\n{said}")
    return finished.stdout

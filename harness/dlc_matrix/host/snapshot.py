"""Copies the code under test: the files that git tracks or does not ignore, as they are when the run starts."""

import contextlib
import glob
import os
import shutil
import stat
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.errors import UsageError
from dlc_matrix.host.git import GitError, run_git
from dlc_matrix.host.ignored import find_ignored
from dlc_matrix.host.links import CopyPlan, plan_copy

MAX_BYTES = 4 * 2**30
MAX_FILES = 250_000


@dataclass(frozen=True)
class SnapshotContents:
    """Which files a snapshot includes. Paths are relative to the root of the code."""

    ignored: tuple[str, ...]
    # Paths that the `copy` setting includes even if they are ignored.
    copied: tuple[str, ...] = ()
    history: bool = False  # whether to include the git history
    git_error: str | None = None  # why git could not say which of the ignored paths are tracked


def select_contents(root: Path, outputs: Sequence[Path]) -> SnapshotContents:
    """Select the files that git does not ignore, leaving out `outputs` too."""
    found = find_ignored(root)
    ignored = list(found.paths)
    # tox writes this pointer to its environment after a run (PEP 832), and the usual `.venv/` rule misses a file.
    if (root / ".venv").is_file():
        ignored.append(".venv")
    # An output may be a link, and then both the link and its target are left out.
    real = []
    for path in outputs:
        real += [path.resolve(), path.absolute().parent.resolve() / path.name]
    inside = [path for path in real if path.is_relative_to(root.resolve())]
    ignored += [path.relative_to(root.resolve()).as_posix() for path in inside]
    return SnapshotContents(tuple(sorted(set(ignored))), git_error=found.git_error)


def expand_glob(root: Path, pattern: str) -> list[str]:
    """Expand a pattern of the `copy` setting. `**` does not match hidden directories, such as .tox."""
    return sorted(found.rstrip("/") for found in glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207


def plan_snapshot(root: Path, contents: SnapshotContents) -> CopyPlan:
    def list_directory(directory: Path) -> list[str] | None:
        try:
            return list_snapshot_paths(directory, select_contents(directory, []))
        except (UsageError, PermissionError):
            return None

    return plan_copy(root.resolve(), list_snapshot_paths(root.resolve(), contents), list_directory)


def write_snapshot(root: Path, contents: SnapshotContents, archive: Path, *, directory: str) -> CopyPlan:
    """Write a tar archive that has the code under `directory`."""

    def normalize(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        member.linkname = plan.retargeted.get(member.name.removeprefix(f"{directory}/"), member.linkname)
        return None if member.isdev() else member

    try:
        plan = plan_snapshot(root, contents)
        with tarfile.open(archive, "w") as tar:
            for name, source in [("", root.resolve()), *sorted(plan.sources.items())]:
                tar.add(source, f"{directory}/{name}", recursive=False, filter=normalize)
            if contents.history and (root / ".git").exists():
                with copy_git_history(root) as history:
                    tar.add(history, f"{directory}/.git", filter=normalize)
    except (PermissionError, FileNotFoundError) as error:
        raise UsageError(
            f"cannot copy {error.filename}: {error.strerror}; make it readable, or add it to .gitignore"
        ) from None
    return plan


def list_snapshot_paths(root: Path, contents: SnapshotContents) -> list[str]:
    """List the paths to copy. Raise UsageError as soon as they pass the limits, before anything is copied."""
    ignored, sizes, total = set(contents.ignored), dict[str, int](), 0
    pending = [(path, False) for path in contents.copied] + [(name.name, True) for name in root.iterdir()]
    while pending:
        path, apply_ignores = pending.pop()
        if apply_ignores and path in ignored:
            continue
        status = (root / path).lstat()
        total += 0 if path in sizes else status.st_size
        sizes[path] = status.st_size
        if total > MAX_BYTES or len(sizes) > MAX_FILES:
            raise _make_too_large_error(sizes, by_size=total > MAX_BYTES)
        if stat.S_ISDIR(status.st_mode):
            pending += [(f"{path}/{child.name}", apply_ignores) for child in (root / path).iterdir()]
    return sorted(sizes)


def _make_too_large_error(sizes: dict[str, int], *, by_size: bool) -> UsageError:
    weights: Counter[str] = Counter()
    for path, size in sizes.items():
        weights[path.partition("/")[0]] += size if by_size else 1
    limit = f"{MAX_BYTES // 2**30} GiB" if by_size else f"{MAX_FILES:,} files"
    return UsageError(
        f"the code to copy into each cell is over the limit of {limit}, most of it in {weights.most_common(1)[0][0]}; "
        "add that to .gitignore, and use `mounts` for whatever the cells need from it"
    )


@contextlib.contextmanager
def copy_git_history(root: Path) -> Iterator[Path]:
    """Yield a temporary .git directory with enough for `git describe`: the commits, tags and files of HEAD.

    The user's own .git is not copied, because it can be very large and its configuration can contain a token.
    """
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
        copy = Path(scratch)
        _git(copy, "init", "--quiet", "--template=", f"--object-format={_rev_parse(root, '--show-object-format')}")
        has_commits = _git(root, "rev-list", "--max-count=1", "--ignore-missing", "HEAD")
        if has_commits:
            _copy_commits(root, copy)
        yield copy / ".git"


def _copy_commits(root: Path, copy: Path) -> None:
    tags = _git(root, "for-each-ref", "--merged=HEAD", "--format=%(objectname) %(refname)", "refs/tags")
    objects = _git(root, "rev-list", "HEAD") + _git(root, "rev-list", "--objects", "--no-object-names", "HEAD^{tree}")
    objects += b"".join(line.split()[0] + b"\n" for line in tags.splitlines())
    _git(root, "pack-objects", "--quiet", str(copy / ".git/objects/pack/pack"), stdin=objects)
    (copy / ".git/packed-refs").write_bytes(tags)
    (copy / ".git/HEAD").write_text(_rev_parse(root, "HEAD") + "\n")
    if (shallow := root / _rev_parse(root, "--git-path", "shallow")).exists():
        shutil.copy(shallow, copy / ".git")
    _git(copy, "read-tree", "HEAD")


def _rev_parse(root: Path, *arguments: str) -> str:
    return os.fsdecode(_git(root, "rev-parse", *arguments).strip())


def _git(directory: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    try:
        return run_git(directory, *arguments, stdin=stdin)
    except GitError as error:
        message = "the project takes its version from git, which failed; install git, or repair the repository"
        raise UsageError(f"{message}\n{error}") from None

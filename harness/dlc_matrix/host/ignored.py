"""Finds the paths in a folder that git ignores and does not track."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dlc_matrix.util.encoding import decode_text
from dlc_matrix.util.text import first_line

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

# Left out where there is no git to ask.
_CLUTTER = (".git", ".hg", ".tox/", ".nox/", "__pycache__/", ".*_cache/", "node_modules/")
# A git hook sets these for the top of its repository, and they mislead git in any other folder.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")


@dataclass(frozen=True)
class IgnoredPaths:
    paths: tuple[str, ...]
    # Set if the folder is in a repository that git could not read. Some of the paths may then be tracked.
    git_error: str | None = None


class _GitError(Exception):
    pass


def find_ignored(root: Path) -> IgnoredPaths:
    top, error = find_repository_root(root), None
    try:
        if top and (found := _ask_git(root, top)):
            return found
    except _GitError as failure:
        error = str(failure)
    return IgnoredPaths(tuple(_ignored_by_rules(root, root, [(root, _rules(_CLUTTER))])), error)


def find_repository_root(path: Path) -> Path | None:
    """Return the top folder of the checkout that holds this path."""
    path = path.resolve()
    return next((folder for folder in (path, *path.parents) if os.path.exists(folder / ".git")), None)  # noqa: PTH110


def _ask_git(root: Path, top: Path) -> IgnoredPaths | None:
    """Return None for a folder that an outer repository ignores as a whole, and so has no say in."""
    try:
        ignored, staged = _list_files(root, {})
    except _GitError as failure:
        try:
            ignored, staged = _list_files_without_configuration(root, top)
        except (_GitError, OSError):
            raise failure from None
    paths = [name.rstrip("/") for name in ignored]
    if "." in paths:
        return None
    errors = []
    for entry in staged:
        name = entry.partition("\t")[2]
        if entry.startswith("160000") and (root / name / ".git").exists():  # a submodule
            inner = find_ignored(root / name)
            paths += [f"{name}/{path}" for path in inner.paths]
            errors.append(inner.git_error)
    return IgnoredPaths((".git", *paths), next(filter(None, errors), None))


def _list_files(root: Path, variables: dict[str, str], *options: str) -> tuple[list[str], list[str]]:
    """Return the ignored paths and the entries of the index."""
    try:
        options += ("--others", "--ignored", "--exclude-standard", "--directory")
        ignored = _git(root, variables, "ls-files", "-z", *options)
    except _GitError as failure:
        # That command also fails deep inside an ignored folder.
        try:
            _git(root, variables, "check-ignore", "--quiet", ".")
        except _GitError:
            raise failure from None
        return ["."], []
    return ignored, _git(root, variables, "ls-files", "-z", "--stage")


def _list_files_without_configuration(root: Path, top: Path) -> tuple[list[str], list[str]]:
    """Git refuses another user's repository because its configuration can run commands. Its index cannot.

    So the index is read through an empty repository of our own. CI containers commonly need this.
    """
    git_folder = top / ".git"
    if git_folder.is_file():  # a worktree or a submodule
        git_folder = top / os.fsdecode(git_folder.read_bytes()).removeprefix("gitdir:").strip()
    (git_folder / "index").stat()  # git would take a missing index for an empty one
    options = [f"--exclude-from={path}" for path in [git_folder / "info/exclude"] if path.is_file()]
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as empty:
        _git(Path(empty), {}, "init", "--quiet", "--bare", "--template=")
        variables = {"GIT_DIR": empty, "GIT_WORK_TREE": str(top), "GIT_INDEX_FILE": str(git_folder / "index")}
        return _list_files(root, variables, *options)


def _git(folder: Path, variables: dict[str, str], *arguments: str) -> list[str]:
    env = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES} | variables
    try:
        finished = subprocess.run(["git", *arguments], cwd=folder, env=env, capture_output=True, check=False)
    except FileNotFoundError:
        raise _GitError("git is not installed") from None
    if finished.returncode:
        raise _GitError(first_line(finished.stderr.decode(errors="replace")) or "git failed")
    return [os.fsdecode(name) for name in finished.stdout.split(b"\0") if name]


def _rules(lines: Sequence[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # slow, and only for code that is not in git

    return GitIgnoreSpec.from_lines(lines)


def _ignored_by_rules(root: Path, folder: Path, rules: "list[tuple[Path, GitIgnoreSpec]]") -> Iterator[str]:
    if (own := folder / ".gitignore").is_file():
        lines = decode_text(own.read_bytes()).splitlines()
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

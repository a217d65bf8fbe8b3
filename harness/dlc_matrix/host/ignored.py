"""Finds the paths in a directory that git ignores and does not track."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dlc_matrix.host.git import GitError, run_git
from dlc_matrix.util.encoding import decode_text
from dlc_matrix.util.text import first_line

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

# These are ignored when git cannot be used.
_DEFAULT_RULES = (".git", ".hg", ".tox/", ".nox/", "__pycache__/", ".*_cache/", "node_modules/")


@dataclass(frozen=True)
class IgnoredPaths:
    paths: tuple[str, ...]
    # Set if the directory is in a repository that git could not read. Some of the paths may then be tracked.
    git_error: str | None = None


def find_ignored(root: Path) -> IgnoredPaths:
    top, error = find_repository_root(root), None
    try:
        if top and (found := _ask_git(root, top)):
            return found
    except GitError as failure:
        error = first_line(str(failure))
    return IgnoredPaths(tuple(_find_ignored_by_rules(root, root, [(root, _parse_rules(_DEFAULT_RULES))])), error)


def find_repository_root(path: Path) -> Path | None:
    """Return the top directory of the checkout that holds this path."""
    path = path.resolve()
    return next((directory for directory in (path, *path.parents) if os.path.exists(directory / ".git")), None)  # noqa: PTH110


def _ask_git(root: Path, top: Path) -> IgnoredPaths | None:
    """Return None if an outer repository ignores the whole directory, in which case its rules do not apply."""
    try:
        ignored, staged = _list_files(root, {})
    except GitError as failure:
        try:
            ignored, staged = _list_files_without_configuration(root, top)
        except (GitError, OSError):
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
    except GitError as failure:
        # ls-files also fails in a subdirectory of an ignored directory, so check for that case.
        try:
            _git(root, variables, "check-ignore", "--quiet", ".")
        except GitError:
            raise failure from None
        return ["."], []
    return ignored, _git(root, variables, "ls-files", "-z", "--stage")


def _list_files_without_configuration(root: Path, top: Path) -> tuple[list[str], list[str]]:
    """List the files of a repository that another user owns, as is common in CI containers.

    Git refuses such a repository because its configuration can run commands. Its index cannot, so the index is read
    through an empty repository instead.
    """
    git_directory = top / ".git"
    if git_directory.is_file():  # a worktree or a submodule
        git_directory = top / os.fsdecode(git_directory.read_bytes()).removeprefix("gitdir:").strip()
    (git_directory / "index").stat()  # Fail if it is missing, as git would treat it as empty.
    exclude_file = git_directory / "info/exclude"
    options = [f"--exclude-from={exclude_file}"] if exclude_file.is_file() else []
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as empty:
        _git(Path(empty), {}, "init", "--quiet", "--bare", "--template=")
        variables = {"GIT_DIR": empty, "GIT_WORK_TREE": str(top), "GIT_INDEX_FILE": str(git_directory / "index")}
        return _list_files(root, variables, *options)


def _git(directory: Path, variables: dict[str, str], *arguments: str) -> list[str]:
    """Return the NUL-separated entries that the command prints."""
    output = run_git(directory, *arguments, variables=variables)
    return [os.fsdecode(name) for name in output.split(b"\0") if name]


def _parse_rules(lines: Sequence[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # Slow to import, and needed only when git cannot be used.

    return GitIgnoreSpec.from_lines(lines)


def _find_ignored_by_rules(root: Path, directory: Path, rules: "list[tuple[Path, GitIgnoreSpec]]") -> Iterator[str]:
    if (gitignore := directory / ".gitignore").is_file():
        lines = decode_text(gitignore.read_bytes()).splitlines()
        rules = [*rules, (directory, _parse_rules(lines))]
    if not os.access(directory, os.R_OK):
        return
    for path in directory.iterdir():
        is_directory = path.is_dir() and not path.is_symlink()
        slash = "/" if is_directory else ""
        decisions = [spec.check_file(f"{path.relative_to(top).as_posix()}{slash}").include for top, spec in rules]
        # As in git, the nearest .gitignore with a matching rule decides.
        ignored = next((decision for decision in reversed(decisions) if decision is not None), False)
        if ignored or (is_directory and os.access(path / "pyvenv.cfg", os.F_OK)):
            yield path.relative_to(root).as_posix()
        elif is_directory:
            inner = list(_find_ignored_by_rules(root, path, rules))
            # As in git, a directory that holds nothing but ignored files is itself ignored.
            is_all_ignored = inner and {root / name for name in inner} == set(path.iterdir())
            yield from [path.relative_to(root).as_posix()] if is_all_ignored else inner

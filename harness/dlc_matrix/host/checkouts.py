"""Copies a local directory into a git repository in the cache, so that it is locked and built like any git URL."""

import os
from pathlib import Path

from dlc_matrix.errors import UsageError
from dlc_matrix.host.git import GitError, GitNotInstalledError, run_git
from dlc_matrix.host.ignored import find_repository_root
from dlc_matrix.host.locks import cache_lock
from dlc_matrix.host.snapshot import list_snapshot_paths, select_contents
from dlc_matrix.util.files import cache_directory
from dlc_matrix.util.git_source import GitSource
from dlc_matrix.util.text import digest

CACHE = "checkouts"
# With a fixed author and date, the same files produce the same commit, and therefore the same image.
_IDENTITY = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", "dlc-matrix"), ("EMAIL", "dlc-matrix@localhost"), ("DATE", "2000-01-01T00:00:00Z"))
}


def commit_directory(directory: Path) -> GitSource:
    """Commit the files that git does not ignore, including uncommitted changes. The directory is only read.

    The commit's parent carries the directory's latest tag, for packages that take their version from git. The real
    history is not copied, because it may be large or shallow.
    """
    directory = directory.resolve()
    top = _find_checkout_root(directory) or directory
    repository = cache_directory(CACHE) / f"{digest(str(top), length=16)}.git"
    with cache_lock(str(repository)):  # another run may be copying the same directory
        commit = _commit_working_tree(repository, top)
    subdirectory = None if directory == top else directory.relative_to(top).as_posix()
    return GitSource(repository.as_uri(), commit, subdirectory)


def _commit_working_tree(repository: Path, top: Path) -> str:
    _git(repository, top, "init", "--quiet", "--template=")
    parent = []
    if tag := _find_latest_tag(top):
        parent = ["-p", _git(repository, top, "commit-tree", "-m", tag, _git(repository, top, "mktree"))]
        _git(repository, top, "tag", "--force", "--annotate", "--message", tag, "--", tag, parent[1])
    paths = list_snapshot_paths(top, select_contents(top, []))
    files = [path for path in paths if (top / path).is_symlink() or (top / path).is_file()]
    listing = b"\0".join(os.fsencode(path) for path in files if ".git" not in Path(path).parts)
    try:
        _git(repository, top, "update-index", "--add", "-z", "--stdin", stdin=listing)
        tree = _git(repository, top, "write-tree")
    finally:
        _index_file(repository).unlink(missing_ok=True)
    commit = _git(repository, top, "commit-tree", "-m", "Working tree", *parent, tree)
    # A clone copies only the commits on a branch. Each commit gets its own, as another run may need an earlier one.
    _git(repository, top, "update-ref", f"refs/heads/tree-{commit}", commit)
    _git(repository, top, "symbolic-ref", "HEAD", f"refs/heads/tree-{commit}")
    return commit


def _find_checkout_root(directory: Path) -> Path | None:
    """Return the root of the repository that tracks the directory, as a package may need files outside its own."""
    top = find_repository_root(directory)
    if top is None or top == directory:
        return top
    try:
        run_git(directory, "ls-files", "--error-unmatch", ".", isolated=True)
    except GitError:
        return None  # The repository tracks nothing in this directory.
    return top


def _find_latest_tag(top: Path) -> str:
    if not (top / ".git").exists():
        return ""
    try:
        return os.fsdecode(run_git(top, "describe", "--tags", "--abbrev=0", "--match=*[0-9]*", isolated=True).strip())
    except GitError:
        return ""


def _index_file(repository: Path) -> Path:
    return repository / f"index-{os.getpid()}"


def _git(repository: Path, top: Path, *arguments: str, stdin: bytes = b"") -> str:
    """Run git on the cache's repository, with `top` as the working tree."""
    # The user's configuration could sign commits or filter files.
    variables = {**_IDENTITY, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_DIR": str(repository)}
    variables["GIT_INDEX_FILE"] = str(_index_file(repository))
    if arguments[0] == "init":
        arguments = (*arguments, "--bare")
    else:
        variables["GIT_WORK_TREE"] = str(top)
    try:
        return run_git(top, *arguments, variables=variables, stdin=stdin, isolated=True).decode().strip()
    except GitNotInstalledError:
        raise UsageError("git is needed to copy a local directory, but it is not on PATH; install git") from None
    except GitError as error:
        raise UsageError(f"git could not copy {top}\n{error}") from None

"""Copies a local folder into a git repository in the cache, so that it is locked and built like any git address."""

import os
import subprocess
from pathlib import Path

from dlc_matrix.errors import UsageError
from dlc_matrix.host.snapshot import list_snapshot_paths, select_contents
from dlc_matrix.util.files import cache_directory
from dlc_matrix.util.git_source import GitSource
from dlc_matrix.util.text import digest

CACHE = "checkouts"
# With a fixed author and date, the same files give the same commit, and so the same image.
_IDENTITY = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in (("NAME", "dlc-matrix"), ("EMAIL", "dlc-matrix@localhost"), ("DATE", "2000-01-01T00:00:00Z"))
}


def commit_directory(folder: Path) -> GitSource:
    """Commit the files that git does not ignore, with uncommitted changes. The folder itself is only read.

    The commit's parent has the folder's latest tag, for a package that takes its version from git. The real history
    is left behind, because it may be large, or shallow and so unfit to clone from.
    """
    folder = folder.resolve()
    top = _top_of_checkout(folder) or folder
    repository = cache_directory(CACHE) / f"{digest(str(top), length=16)}.git"
    _git(repository, top, "init", "--quiet", "--template=")
    parent = []
    if tag := _latest_tag(top):
        parent = ["-p", _git(repository, top, "commit-tree", "-m", tag, _git(repository, top, "mktree"))]
        _git(repository, top, "tag", "--force", "--annotate", "--message", tag, "--", tag, parent[1])
    paths = list_snapshot_paths(top, select_contents(top, []))
    files = [path for path in paths if (top / path).is_symlink() or (top / path).is_file()]
    listing = b"\0".join(os.fsencode(path) for path in files if ".git" not in Path(path).parts)
    try:
        _git(repository, top, "update-index", "--add", "-z", "--stdin", given=listing)
        tree = _git(repository, top, "write-tree")
    finally:
        _index_file(repository).unlink(missing_ok=True)
    commit = _git(repository, top, "commit-tree", "-m", "Working tree", *parent, tree)
    # A clone brings only what a branch reaches, and another run may still need an earlier commit.
    _git(repository, top, "update-ref", f"refs/heads/tree-{commit}", commit)
    _git(repository, top, "symbolic-ref", "HEAD", f"refs/heads/tree-{commit}")
    return GitSource(repository.as_uri(), commit, folder.relative_to(top).as_posix() if folder != top else None)


def _top_of_checkout(folder: Path) -> Path | None:
    """A package inside a larger repository may need the files beside it to build."""
    top = next((path for path in (folder, *folder.parents) if (path / ".git").exists()), None)
    if top is None or top == folder:
        return top
    return top if _run(["git", "ls-files", "--error-unmatch", "."], folder, {}).returncode == 0 else None


def _latest_tag(top: Path) -> str:
    if not (top / ".git").exists():
        return ""
    return os.fsdecode(_run(["git", "describe", "--tags", "--abbrev=0", "--match=*[0-9]*"], top, {}).stdout.strip())


def _index_file(repository: Path) -> Path:
    return repository / f"index-{os.getpid()}"


def _git(repository: Path, top: Path, *arguments: str, given: bytes = b"") -> str:
    # The user's configuration could sign commits or filter files.
    variables = {**_IDENTITY, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_DIR": str(repository)}
    variables["GIT_INDEX_FILE"] = str(_index_file(repository))
    if arguments[0] == "init":
        arguments = (*arguments, "--bare")
    else:
        variables["GIT_WORK_TREE"] = str(top)
    finished = _run(["git", *arguments], top, variables, given)
    if finished.returncode:
        raise UsageError(f"git could not copy {top}\n{finished.stderr.decode(errors='replace').strip()}")
    return finished.stdout.decode().strip()


def _run(
    command: list[str], folder: Path, variables: dict[str, str], given: bytes = b""
) -> subprocess.CompletedProcess[bytes]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | variables
    try:
        return subprocess.run(command, cwd=folder, env=env, input=given, capture_output=True, check=False)
    except FileNotFoundError:
        raise UsageError("a local folder is copied with git, which is not on PATH; install git") from None

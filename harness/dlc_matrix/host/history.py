"""Enough of a repository for `git describe`: its commits, its tags and the files of HEAD.

The user's own .git stays behind. It can be gigabytes, and its configuration can hold a token.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dlc_matrix.errors import UsageError


@contextlib.contextmanager
def history_of(root: Path) -> Iterator[Path]:
    """A .git folder, for as long as the context is open."""
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
        copy = Path(scratch)
        _git(copy, "init", "--quiet", "--template=", f"--object-format={_text(root, '--show-object-format')}")
        if _git(root, "rev-list", "--max-count=1", "--ignore-missing", "HEAD"):  # it has a commit
            _fill(root, copy)
        yield copy / ".git"


def _fill(root: Path, copy: Path) -> None:
    tags = _git(root, "for-each-ref", "--merged=HEAD", "--format=%(objectname) %(refname)", "refs/tags")
    objects = _git(root, "rev-list", "HEAD") + _git(root, "rev-list", "--objects", "--no-object-names", "HEAD^{tree}")
    objects += b"".join(line.split()[0] + b"\n" for line in tags.splitlines())
    _git(root, "pack-objects", "--quiet", str(copy / ".git/objects/pack/pack"), given=objects)
    (copy / ".git/packed-refs").write_bytes(tags)
    (copy / ".git/HEAD").write_text(_text(root, "HEAD") + "\n")
    if (shallow := root / _text(root, "--git-path", "shallow")).exists():
        shutil.copy(shallow, copy / ".git")
    _git(copy, "read-tree", "HEAD")


def _text(root: Path, *question: str) -> str:
    return os.fsdecode(_git(root, "rev-parse", *question).strip())


def _git(folder: Path, *arguments: str, given: bytes = b"") -> bytes:
    # A git hook sets these, and they would turn a command on the copy against the user's repository.
    env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")}
    finished = subprocess.run(["git", *arguments], cwd=folder, env=env, input=given, capture_output=True, check=False)
    if finished.returncode:
        said = finished.stderr.decode(errors="replace").strip()
        raise UsageError(f"the project takes its version from git, which failed; repair the repository\n{said}")
    return finished.stdout

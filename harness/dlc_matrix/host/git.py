"""Runs short git commands and captures their output."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

# A git hook sets these for its own repository. They would make git use that repository from any directory.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")


class GitError(Exception):
    """A git command failed. The message is what it wrote to stderr."""


class GitNotInstalledError(GitError):
    def __init__(self) -> None:
        super().__init__("git is not installed")


def run_git(
    directory: Path,
    *arguments: str,
    variables: Mapping[str, str] | None = None,
    stdin: bytes = b"",
    isolated: bool = False,
) -> bytes:
    """Return the command's stdout. If `isolated` is set, it inherits none of the user's GIT_* variables."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in _HOOK_VARIABLES and not (isolated and name.startswith("GIT_"))
    }
    environment.update(variables or {})
    command = ["git", *arguments]
    try:
        result = subprocess.run(command, cwd=directory, env=environment, input=stdin, capture_output=True, check=False)
    except FileNotFoundError:
        raise GitNotInstalledError from None
    if result.returncode:
        raise GitError(result.stderr.decode(errors="replace").strip() or "git failed")
    return result.stdout

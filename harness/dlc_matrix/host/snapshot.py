"""The code under test: the files that git tracks or does not ignore, as they are when the run starts."""

import os
import subprocess
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from dlc_matrix.errors import UsageError

# Left out where there is no git to ask.
_CLUTTER = (".git", ".hg", ".tox/", ".nox/", "__pycache__/", ".*_cache/", "node_modules/")


def ignored_paths(root: Path, outputs: Sequence[Path]) -> list[str]:
    """The files and folders under `root` that stay behind, relative to it."""
    ignored = _ignored_by_git(root)
    if ignored is None:
        ignored = list(_ignored_by_rules(root, root, [(root, GitIgnoreSpec.from_lines(_CLUTTER))]))
    inside = [path.resolve() for path in outputs if path.resolve().is_relative_to(root.resolve())]
    return sorted({*ignored, *(path.relative_to(root.resolve()).as_posix() for path in inside)})


def write_snapshot(root: Path, ignored: Sequence[str], archive: Path, *, folder: str) -> None:
    """Write a tar archive in which the tree stands under `folder`."""
    left_out = {f"{folder}/{path}" for path in ignored}

    def admit(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if member.name in left_out or member.isdev():
            return None
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    try:
        with tarfile.open(archive, "w") as tar:
            tar.add(root.resolve(), folder, filter=admit)
    except (PermissionError, FileNotFoundError) as error:
        raise UsageError(
            f"cannot copy {error.filename}: {error.strerror}; make it readable, or add it to .gitignore"
        ) from None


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


def _ignored_by_rules(root: Path, folder: Path, rules: list[tuple[Path, GitIgnoreSpec]]) -> Iterator[str]:
    if (own := folder / ".gitignore").is_file():
        lines = own.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        rules = [*rules, (folder, GitIgnoreSpec.from_lines(lines))]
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

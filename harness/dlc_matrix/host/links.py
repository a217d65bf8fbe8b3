"""Decides what becomes of each symbolic link when a directory is copied to another place."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from dlc_matrix.host.ignored import find_ignored, find_repository_root
from dlc_matrix.host.pytest_files import find_test_files, is_pytest_file


@dataclass
class CopyPlan:
    """What the copy will contain. Every key and name is a path in the copy."""

    # Where each entry is read from. For a link that is replaced by a copy of its target, that is the target.
    sources: dict[str, Path] = field(default_factory=dict)
    # Links whose target path is rewritten, so that they point to the same file in the copy.
    retargeted: dict[str, str] = field(default_factory=dict)
    # Links that are replaced by a copy of their target.
    followed: list[str] = field(default_factory=list)
    # Links whose targets are not copied.
    stranded: list[str] = field(default_factory=list)


def plan_copy(root: Path, paths: Sequence[str], list_directory: Callable[[Path], Sequence[str] | None]) -> CopyPlan:
    """Plan a copy of `paths`. `list_directory` lists a linked directory, or returns None if it is too large.

    A link's target is copied only if it is Python code or belongs to the repository. Anything else may be a large data
    set or a private file.
    """
    plan, repository = CopyPlan(), find_repository_root(root)
    # The name in the copy of each real path.
    names = {root: "."}
    ignored_in_repository = cache(
        lambda: [repository / path for path in find_ignored(repository).paths] if repository else []
    )

    def should_copy_target(link: Path, target: Path) -> bool:
        if root.is_relative_to(target):
            return False
        if _is_code(link, target):
            return True
        if not (repository and target.is_relative_to(repository)) or target.is_relative_to(root):
            return False
        return not any(map(target.is_relative_to, ignored_in_repository()))

    pending = [(root, "", paths)]
    for directory, prefix, relative_paths in pending:
        entries = {prefix + path: directory / path for path in relative_paths}
        plan.sources |= entries
        names |= {source: name for name, source in entries.items() if source not in names}
        for name, link in entries.items():
            if not (link.is_symlink() and os.access(link, os.F_OK)):
                continue  # A link that is broken here may be valid in the cell.
            target = link.resolve()
            if target in names:
                if not _stays_inside(link, directory, names):
                    plan.retargeted[name] = os.path.relpath(names[target], Path(name).parent)
            elif (
                should_copy_target(link, target)
                and (inner := list_directory(target) if target.is_dir() else ()) is not None
            ):
                plan.sources[name] = target
                plan.followed.append(name)
                if target.is_dir():
                    names[target] = name
                    pending.append((target, f"{name}/", inner))
            else:
                plan.stranded.append(name)
    return plan


def _stays_inside(link: Path, directory: Path, copied: dict[Path, str]) -> bool:
    """Return whether the link, as written, reaches a copied entry without leaving the directory."""
    text = link.readlink()
    path = os.path.normpath(link.parent.relative_to(directory) / text)
    return not text.is_absolute() and Path(path).parts[:1] != ("..",) and directory / path in copied


def _is_code(link: Path, target: Path) -> bool:
    if not target.is_dir():
        return target.suffix == ".py" or (is_pytest_file(link.name) and target.suffix == link.suffix)
    is_environment = os.access(target / "pyvenv.cfg", os.F_OK)
    return not is_environment and (any(target.glob("*.py")) or any(find_test_files(target)))

"""Lists the releases of a package, and locks one cell with each of them as `--with` would."""

import contextlib
import dataclasses
from collections.abc import Iterator

from packaging.tags import Tag
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from dlc_matrix.errors import BuildError, UsageError
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.locking.resolver import UpdatePolicy
from dlc_matrix.matrix.replacements import Replacement, parse_replacements
from dlc_matrix.matrix.selection import Selection
from dlc_matrix.util.concurrency import Once
from dlc_matrix.util.text import first_line
from dlc_matrix.workflows.project import Plan, Project


class ReleaseLocks:
    """Nothing is written to matrix.lock. It is safe to share between threads."""

    def __init__(self, project: Project, plan: Plan, start: LockedCell, package: str, *, strict: bool) -> None:
        self._project = project
        self._start = start
        self._package = package
        self._strict = strict
        self.replacements = [one for one in plan.replaced if one.axis != package]
        self._locks: Once[LockedCell | str] = Once()
        index = dict(start.request.sources).get(package) if start.request else None
        self._listing = plan.resolver.get_listing(package, start.cell, index)
        # Oldest first, without pre-releases and yanked releases.
        self.published = [release for release in self._listing.versions("", as_of=None) if not release.is_prerelease]

    def find_unusable(self) -> dict[Version, str]:
        """Return the releases that the index's listing alone rules out for this cell, each with the reason."""
        target = self._start.target
        in_time = set(self._listing.versions("", as_of=target.as_of))
        for_python = set(self._listing.versions("", as_of=None, python=target.python))
        wheels = {release: list(filter(self._fits, self._list_tags(release))) for release in self.published}
        # Building each release of a compiled package from source could take hours, and users would not do it either.
        newest_wheels = next(filter(None, reversed(wheels.values())), [])
        is_compiled = bool(newest_wheels) and all(tag.platform != "any" for tag in newest_wheels)
        reasons = {}
        for release in self.published:
            if release not in in_time:
                reasons[release] = f"published after the cell's as-of date, {target.as_of}"
            elif release not in for_python:
                reasons[release] = f"does not support Python {target.python}"
            elif is_compiled and not wheels[release]:
                reasons[release] = f"has no wheel for Python {target.python} on {target.platform}"
        return reasons

    def lock(self, release: Version) -> LockedCell | str:
        """Return the cell with this release, or the reason why it cannot have it."""
        return self._locks.get(release, lambda: self._lock(release))

    def format_replacements(self, release: Version) -> tuple[str, ...]:
        """Return the arguments of --with that give the cell this release."""
        return tuple(map(str, self._list_replacements(release)))

    def _list_replacements(self, release: Version) -> list[Replacement]:
        return [*self.replacements, *parse_replacements([f"{self._package}=={release}"])]

    def _lock(self, release: Version) -> LockedCell | str:
        replacements = self._list_replacements(release)
        # Each release starts from the same lock, so that its pins do not depend on which releases came before it.
        project = self._project.copy()
        selection = Selection((self._start.cell.id,))
        try:
            plan = project.plan(selection, UpdatePolicy.MISSING, strict=self._strict, replacements=replacements)
            cell = plan.cells[0]
            settings = dataclasses.replace(
                cell.settings,
                ignore_bounds=tuple(dict.fromkeys([*cell.settings.ignore_bounds, self._package])),
                # A drift gate needs the result of another cell, which does not run.
                gates=tuple(gate for gate in cell.settings.gates if not gate.drift or gate.baseline == cell.id),
            )
            return plan.locker.lock(dataclasses.replace(cell, settings=settings))
        except (BuildError, UsageError) as error:
            return first_line(str(error))

    def _list_tags(self, release: Version) -> Iterator[Tag]:
        for file in self._listing.list_files(release):
            with contextlib.suppress(InvalidWheelFilename):
                yield from parse_wheel_filename(file.filename)[3]

    def _fits(self, tag: Tag) -> bool:
        """Tell whether the wheel may fit the cell. uv has the last word, as it also knows the version of glibc."""
        target = self._start.target
        minor = Version(target.python).minor
        minors = range(minor + 1) if tag.abi in ("abi3", "none") else [minor]
        interpreters = {"py3", *(f"{prefix}3{number}" for prefix in ("py", "cp") for number in minors)}
        is_linux = tag.platform.startswith(("manylinux", "linux")) and tag.platform.endswith(target.platform)
        return tag.interpreter in interpreters and (is_linux or tag.platform == "any")

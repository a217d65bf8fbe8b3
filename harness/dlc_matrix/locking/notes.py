"""Writes the notes and warnings about a locked cell: what influenced its versions, and what is wrong with them."""

from collections.abc import Iterator, Mapping

from packaging.version import Version

from dlc_matrix.catalog.limits import Limit
from dlc_matrix.locking.bounds import applies_to
from dlc_matrix.locking.chooser import Choice
from dlc_matrix.locking.limits import find_active_limits, find_broken_limits, get_released_versions
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.locking.request import get_project_versions
from dlc_matrix.locking.uv import OPTIONAL_FAMILY
from dlc_matrix.matrix.versions import satisfies
from dlc_matrix.projects.model import DeclaredDependencies
from dlc_matrix.util.text import join_names

_UPGRADE = "`dlc-matrix lock --upgrade`"


def list_notes(locked: LockedCell, choices: Mapping[str, Choice]) -> tuple[str, ...]:
    return (
        *_describe_held_back(locked, choices),
        *_describe_applied_limits(locked),
        *_describe_project_lock_changes(locked),
    )


def list_warnings(locked: LockedCell) -> tuple[str, ...]:
    return (*locked.declared.warnings, *_describe_broken_limits(locked), *_describe_mismatched_builds(locked))


def list_unmet_declarations(
    locked: LockedCell, declared: DeclaredDependencies, indexes: Mapping[str, str]
) -> Iterator[str]:
    """For a lock from release 0.1.0, describe each of the project's declarations that its pins do not follow."""
    if declared.error:
        yield f"the lock is from an earlier dlc-matrix, and {_UPGRADE} would fail: {declared.error.message}"
    pins, sources = {pin.name: pin for pin in locked.pins}, dict(declared.sources)
    if any(indexes[name] != locked.cell.indexes.get(name) for name in indexes.keys() - sources.values()):
        yield f"the lock is from an earlier dlc-matrix and does not use the project's indexes; run {_UPGRADE}"
    overridden = {dependency.requirement.name for dependency in declared.overrides}
    needs = (dependency for dependency in declared.dependencies if dependency.requirement.name not in overridden)
    for dependency in (*declared.overrides, *needs):
        requirement, pin = dependency.requirement, pins.get(dependency.requirement.name)
        if not applies_to(dependency, locked.target):
            continue
        described = f"{requirement} ({dependency.origin})"
        if pin is None:
            if not (dependency.constraint or requirement.name in (*overridden, *declared.excluded)):
                yield f"the lock is from an earlier dlc-matrix and lacks {described}; {_UPGRADE} adds it"
        elif (requirement.url and not pin.url) or not satisfies(pin.version, str(requirement.specifier)):
            yield f"the lock is from an earlier dlc-matrix and has {pin}, not {described}; {_UPGRADE} changes that"
        elif requirement.name in sources and pin.index is None:
            index = f'the index "{sources[pin.name]}"'
            yield f"the lock is from an earlier dlc-matrix and does not take {pin} from {index}; run {_UPGRADE}"
    for name in sorted(pins.keys() & declared.excluded - locked.cell.packages.keys()):
        yield f"the lock is from an earlier dlc-matrix and takes {pins[name]} from the index; {_UPGRADE} leaves it out"


def _describe_held_back(locked: LockedCell, choices: Mapping[str, Choice]) -> Iterator[str]:
    origins = {
        str(dependency.requirement): dependency.origin for dependency in locked.declared.overrides
    } | locked.declared.origins
    limited = {limit.limited for limit in find_active_limits(locked.pins)}
    for name, choice in choices.items():
        # A known limit has a note of its own, and a companion is expected to follow its framework.
        if not (choice.obstacles or (choice.unbounded and name not in limited)):
            continue
        causes = [f"{text} ({origins[text]})" if text in origins else text for text in choice.obstacles]
        cause = join_names(causes or ["the other dependencies"])
        instead = f", not {choice.unbounded}" if choice.unbounded else ""
        if locked.cell.packages[name].oldest:
            yield f"{name} is {choice.version}{instead}: the oldest release that fits {cause}"
        else:
            yield f"{name} is {choice.version}{instead}: held back by {cause}"


def _describe_applied_limits(locked: LockedCell) -> Iterator[str]:
    """If several limits concern the same two packages, only the first is described, because it is the strictest."""
    versions = get_released_versions(locked.pins)
    applied: dict[tuple[str, str], Limit] = {}
    for limit in find_active_limits(locked.pins):
        if not limit.companion and limit.allows(versions[limit.limited]):
            applied.setdefault((limit.limited, limit.package), limit)
    by_requirement: dict[str, list[Limit]] = {}
    for _, limit in sorted(applied.items()):
        by_requirement.setdefault(limit.requirement, []).append(limit)
    for requirement, limits in by_requirement.items():
        packages = join_names(f"{limit.package} {versions[limit.package]}" for limit in limits)
        yield f"applied the known limit {requirement} for {packages}: {limits[0].reason}"


def _describe_project_lock_changes(locked: LockedCell) -> Iterator[str]:
    if not locked.declared.locked:
        return
    before = get_project_versions(locked.declared, locked.target)
    moved = [
        f"{name} {before[name]} to {version}"
        for name, version in get_released_versions(locked.pins).items()
        if name in before and name not in locked.cell.packages and Version(version) != Version(before[name])
    ]
    if moved:
        yield f"moved from {locked.declared.locked.path}: {', '.join(moved)}"


def _describe_broken_limits(locked: LockedCell) -> Iterator[str]:
    versions = get_released_versions(locked.pins)
    pairs: dict[tuple[str, str], Limit] = {}
    for limit in find_broken_limits(locked.pins):
        pairs.setdefault((limit.package, limit.limited), limit)
    for limit in pairs.values():
        yield (
            f"{limit.package} {versions[limit.package]} needs {limit.requirement} ({limit.reason}), but the lock has "
            f"{limit.limited} {versions[limit.limited]}; {_UPGRADE} corrects that unless both versions are required"
        )


def _describe_mismatched_builds(locked: LockedCell) -> Iterator[str]:
    index = next((pin.index for pin in locked.pins if pin.name == "torch"), None)
    for pin in locked.pins:
        if index and index.startswith("pytorch/") and pin.name in OPTIONAL_FAMILY and not (pin.index or pin.url):
            yield (
                f"{pin.name} {pin.version} is the default index's build, and torch is from {index}; "
                f"{_UPGRADE} takes it from there too if that index has it"
            )

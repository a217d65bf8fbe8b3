"""Rewrites the diagnosis of a missing name with the release that removed or added it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from packaging.version import Version

from dlc_matrix.analysis.causes import Cause
from dlc_matrix.analysis.diagnosis import is_recognised
from dlc_matrix.results.model import CellResult, Confidence, Diagnosis, NameChange, NameKind

_KINDS = {NameKind.KEYWORD: "changed-argument", NameKind.MODULE: "missing-module"}


def add_name_changes(causes: Sequence[Cause], results: Sequence[CellResult]) -> list[Cause]:
    by_cell = {result.id: result.name_changes for result in results}

    def describe(cause: Cause) -> Cause:
        cells = dict.fromkeys(cell for finding in cause.findings for cell in finding.cells)
        changes = (change for cell in cells for change in by_cell[cell])
        return replace(cause, diagnosis=describe_name_changes(cause.diagnosis, changes))

    return list(map(describe, causes))


def describe_name_changes(diagnosis: Diagnosis | None, changes: Iterable[NameChange]) -> Diagnosis | None:
    """`changes` are those of all the cells that the diagnosis is about."""
    groups: dict[tuple[object, ...], list[NameChange]] = {}
    for change in changes:
        if diagnosis and change.missing == diagnosis.missing:
            groups.setdefault((change.symbol, change.removed_in, change.added_in), []).append(change)
    if not (diagnosis and groups):
        return diagnosis
    [first, *_], *others = groups.values()
    # A package that is named beside the owner is the one whose code used the name.
    user = next((name for name in diagnosis.packages if name not in (first.package, first.missing.package)), None)
    place = f"by {user}" if user else f"at {diagnosis.location}" if diagnosis.location else None
    alternative = f"choose a release of {user} that does not use the name" if user else "stop using the name"
    return replace(
        diagnosis,
        kind=diagnosis.kind if is_recognised(diagnosis) else _KINDS.get(first.missing.kind, "changed-attribute"),
        blame="versions",
        cause=" ".join(_write_sentence(group, place, is_only=not others) for group in groups.values()),
        fix=f"Limit {first.package} in your requirements or in the matrix, or {alternative}.",
        confidence=Confidence.CERTAIN,
        packages=tuple(dict.fromkeys((first.package, *diagnosis.packages))),
    )


def _write_sentence(changes: Sequence[NameChange], place: str | None, *, is_only: bool) -> str:
    change = changes[0]
    events, specifiers = [], []
    if change.removed_in:
        events.append(f"was removed in {change.removed_in}")
        specifiers.append(f"`{change.package}<{_shorten(change.removed_in)}`")
    if change.added_in:
        events.append(f"{'came back' if change.removed_in else 'was added'} in {change.added_in}")
        specifiers.append(f"`{change.package}>={_shorten(change.added_in)}`")
    # The symbol does not always show the package, as with sklearn or pkg_resources.
    package = "" if change.symbol.partition(".")[0] == change.package.replace("-", "_") else f"{change.package} "
    oldest, *newer = sorted({one.version for one in changes}, key=Version)
    if len(changes) == 1:
        cells = f"{'this' if is_only else 'one'} cell has"
    else:
        cells = f"{'these' if is_only else len(changes)} cells have"
    clauses = [
        f"`{change.symbol}` {' and '.join(events)}",
        f"{cells} {package}{oldest}{f' to {newer[-1]}' if newer else ''}",
        place and f"it is used {place}",
        f"use {' or '.join(specifiers)}",
    ]
    return f"{'; '.join(filter(None, clauses))}."


def _shorten(version: str) -> str:
    return version.removesuffix(".0") if version.count(".") == 2 else version

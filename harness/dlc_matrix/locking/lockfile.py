"""Reads and writes matrix.lock, which stores each version choice and each resolution with its request."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tomli_w
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dlc_matrix.errors import UsageError
from dlc_matrix.locking.model import Conflict, Pin, Pins, ResolveRequest, Target
from dlc_matrix.locking.uv import select_usable_files
from dlc_matrix.matrix.versions import satisfies
from dlc_matrix.util.encoding import decode_text
from dlc_matrix.util.git_source import GitSource
from dlc_matrix.util.text import digest

FORMAT = 1
# The version of the rules by which a project is read. Release 0.1.0 did not store it, and it ignored uv's settings and
# the project's bounds.
FIRST_RULES, RULES = 1, 2
_HEADER = "# Written by `dlc-matrix lock`. Commit it; `dlc-matrix lock --upgrade` moves it to newer releases.\n"
_PIN = re.compile(r"([a-z0-9][a-z0-9-]*)==([\w.+!]+)(?: from (\w[\w/-]*)| @ ((?:git\+\w+|https?)://\S+))?")


@dataclass(frozen=True)
class Resolution:
    cells: tuple[str, ...]
    result: Pins | Conflict
    # Whether the framework came from the default index because its own index was unreachable. Only release
    # 0.1.0 wrote such entries to matrix.lock.
    fallback: bool = False
    rules: int = RULES
    # The reason why the stored pins cannot be trusted, if any. They are then only preferences for the next resolution.
    damage: str | None = None


@dataclass
class Lock:
    choices: dict[str, str | Conflict] = field(default_factory=dict)
    resolutions: dict[ResolveRequest, Resolution] = field(default_factory=dict)
    # For some of the choices, the requirements that held the version back.
    obstacles: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # The cell id and platform of each resolution that the current command has replaced. This is not stored.
    renewed: set[tuple[str, str]] = field(default_factory=set, compare=False)

    def has_first_rules(self) -> bool:
        """Return whether any resolution was written by release 0.1.0."""
        return any(resolution.rules == FIRST_RULES for resolution in list(self.resolutions.values()))


def read_lock(path: Path) -> Lock:
    try:
        text = decode_text(path.read_bytes(), strict=True)
        if re.search(r"^(<{7}|>{7}) ", text, re.M):
            raise UsageError(f"{path} has an unresolved merge conflict; keep either side and run `dlc-matrix lock`")
        if text.strip() and not re.search(r"^format\b|dlc-matrix lock", text, re.M):
            raise UsageError(
                f"{path} was not written by dlc-matrix; the lock is named after the matrix file, so rename one of them"
            )
        stored = tomllib.loads(text)
        if stored["format"] > FORMAT:
            raise UsageError(f"{path} has format {stored['format']}, from a newer dlc-matrix; upgrade dlc-matrix")
        choices = {
            lock_key: _check_version(result) if isinstance(result, str) else _read_conflict(result)
            for lock_key, result in stored.get("choices", {}).items()
        }
        resolutions: dict[ResolveRequest, Resolution] = {}
        for request, resolution in (_read_resolution(entry, stored) for entry in stored.get("resolutions", ())):
            resolutions[request] = _merge_duplicates(resolutions.get(request, resolution), resolution)
        obstacles = {lock_key: tuple(map(str, texts)) for lock_key, texts in stored.get("held-back", {}).items()}
        return Lock(choices, resolutions, obstacles)
    except FileNotFoundError:
        return Lock()
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UsageError(
            f"cannot read {path}: {cause}; restore it from version control, or delete it and run `dlc-matrix lock`"
        ) from None


def _merge_duplicates(first: Resolution, second: Resolution) -> Resolution:
    """Combine two entries for the same request, which a git merge can leave behind."""
    damage = "it has two different entries for this cell" if first.result != second.result else None
    cells = tuple(dict.fromkeys((*first.cells, *second.cells)))
    return replace(first, cells=cells, damage=first.damage or second.damage or damage)


def _compute_checksum(request: ResolveRequest, result: Pins | Conflict) -> str:
    """The checksum detects pins that git merged from two branches into a set that was never resolved together."""
    return digest(request.requires, request.constraints, str(request.target), _to_hashable(result), length=12)


def render_lock(lock: Lock) -> str:
    resolutions = sorted(lock.resolutions.items(), key=lambda item: (item[0].target.platform, item[1].cells))
    choices = {
        lock_key: result if isinstance(result, str) else _serialize_conflict(result)
        for lock_key, result in sorted(lock.choices.items())
    }
    files: dict[str, dict[str, str]] = {}
    for pin in _list_pins(lock):
        files.setdefault(str(pin), {}).update(pin.files)
    parts = [
        _HEADER + tomli_w.dumps({"format": FORMAT}),
        tomli_w.dumps({"choices": choices}),
        *([tomli_w.dumps({"held-back": dict(sorted(lock.obstacles.items()))})] if lock.obstacles else []),
        *("[[resolutions]]\n" + tomli_w.dumps(_serialize_resolution(*item)) for item in resolutions),
        "[files]\n" + "".join(_render_file_hashes(files)),
    ]
    return "\n".join(parts)


def hash_lock_entries(lock: Lock) -> dict[str, str]:
    """Map a hash of each entry's key to a hash of its value. results.json stores this to compare the locks of runs."""
    entries: dict[str, object] = {lock_key: _to_hashable(result) for lock_key, result in lock.choices.items()}
    entries |= {_identify_request(request): _to_hashable(found.result) for request, found in lock.resolutions.items()}
    return dict(sorted((digest(lock_key, length=12), digest(found, length=12)) for lock_key, found in entries.items()))


def _identify_request(request: ResolveRequest) -> str:
    """Return the text whose hash identifies a request in results.json.

    Runs can be merged only if these hashes match, so the text must stay the same in every release, whatever the
    classes and fields are called. Fields that release 0.1.0 lacked are added only when they are set.
    """
    target = request.target
    text = (
        f"Inputs(target=Target(platform={target.platform!r}, glibc={target.glibc!r}, python={target.python!r}, "
        f"as_of={target.as_of!r}), requires={request.requires!r}, without={request.without!r}, "
        f"index={request.index!r}, constraints={request.constraints!r}, sources={request.sources!r}, "
        f"unisolated={request.unisolated!r}, lowest={request.lowest!r})"
    )
    if request.overrides or request.project_lock:
        text += f"({request.overrides!r}, {request.project_lock!r})"
    return text


def _to_hashable(result: str | Pins | Conflict) -> object:
    if isinstance(result, Conflict):
        return "conflict"
    if isinstance(result, str):
        return result
    return sorted(map(str, result))


def _list_pins(lock: Lock) -> Iterator[Pin]:
    for resolution in lock.resolutions.values():
        if not isinstance(resolution.result, Conflict):
            yield from resolution.result


def _render_file_hashes(files: dict[str, dict[str, str]]) -> Iterator[str]:
    """Write one line for each file, so that a diff shows only the files that were added or removed."""
    for pin in sorted(files):
        for label, sha in sorted(files[pin].items()):
            yield f'"{pin}"."{label}" = "sha256:{sha}"\n'


def _serialize_resolution(request: ResolveRequest, resolution: Resolution) -> dict[str, object]:
    target, result = request.target, resolution.result
    checksum = None if resolution.rules == FIRST_RULES else _compute_checksum(request, result)
    fields = {
        "cells": resolution.cells,
        "platform": target.platform,
        "glibc": target.glibc,
        "python": target.python,
        "as-of": target.as_of,
        "requires": request.requires,
        "without": request.without,
        "index": request.index,
        "constraints": request.constraints,
        "sources": [f"{name} from {index}" for name, index in request.sources],
        "unisolated": request.unisolated,
        "lowest": request.lowest,
        "overrides": request.overrides,
        "project-lock": request.project_lock,
        "fallback": resolution.fallback,
        "rules": None if resolution.rules == FIRST_RULES else resolution.rules,
        "checksum": "invalid" if resolution.damage else checksum,
        **(_serialize_conflict(result) if isinstance(result, Conflict) else {"packages": list(map(str, result))}),
    }
    return {key: value for key, value in fields.items() if value}


def _serialize_conflict(conflict: Conflict) -> dict[str, object]:
    return {"conflict": conflict.culprits, "detail": conflict.detail}


def _read_conflict(entry: dict[str, Any]) -> Conflict:
    return Conflict(tuple(entry["conflict"]), entry["detail"])


def _read_resolution(entry: dict[str, Any], stored: dict[str, Any]) -> tuple[ResolveRequest, Resolution]:
    target = Target(entry["platform"], entry["glibc"], _check_version(entry["python"]), entry.get("as-of"))
    lists = {key: tuple(entry.get(key, ())) for key in ("without", "constraints", "unisolated", "lowest", "overrides")}
    sources = tuple((name, index) for name, _, index in map(str.split, entry.get("sources", ())))
    request = ResolveRequest(
        target,
        tuple(entry["requires"]),
        index=entry.get("index"),
        sources=sources,
        project_lock=entry.get("project-lock"),
        **lists,
    )
    result: Pins | Conflict
    if "conflict" in entry:
        result = _read_conflict(entry)
    else:
        result = tuple(_read_pin(text, stored["files"].get(text, {}), target) for text in entry["packages"])
    damage = None
    if entry.get("checksum") != _compute_checksum(request, result):
        damage = None if isinstance(result, Conflict) else _find_contradiction(request, result)
        if "checksum" in entry:
            damage = damage or "its pins for this cell were edited or merged after they were resolved"
    return request, Resolution(
        tuple(entry["cells"]), result, entry.get("fallback", False), entry.get("rules", FIRST_RULES), damage
    )


def _read_pin(text: str, files: dict[str, str], target: Target) -> Pin:
    # The text is written to a requirements file later, so check it strictly to keep options out.
    usable = select_usable_files(files, target)
    found = _PIN.fullmatch(text)
    commit = found and (found[4] or "").startswith("git+") and GitSource.parse(found[4]).revision
    if not (found and (usable or commit) and all(re.fullmatch("sha256:[0-9a-f]{64}", sha) for sha in usable.values())):
        raise ValueError(f"the entry for {text} is damaged")
    hashes = {label: sha.removeprefix("sha256:") for label, sha in usable.items()}
    return Pin(found[1], found[2], found[3], hashes, found[4])


def _check_version(text: str) -> str:
    """Accept a version, a version with a git commit, or the space-separated versions of a `pick`."""
    if not re.fullmatch(r"\d[\w.+!]*(@[0-9a-f]{40,64}|( \d[\w.+!]*)*)", text):
        raise ValueError(f'"{text}" is not a version')
    return text


def _find_contradiction(request: ResolveRequest, pins: Pins) -> str | None:
    """Describe the first way in which stored pins contradict their request.

    Requirements with markers are not checked.
    """
    for name, count in Counter(pin.name for pin in pins).items():
        if count > 1:
            return f"it pins {name} more than once"
    by_name = {pin.name: pin for pin in pins}
    overridden = {canonicalize_name(Requirement(text).name) for text in request.overrides}
    for text in (*request.requires, *request.constraints, *request.overrides):
        requirement = Requirement(text)
        name = canonicalize_name(requirement.name)
        if requirement.marker or name in request.without or (name in overridden and text not in request.overrides):
            continue
        pin = by_name.get(name)
        if pin is None and text in request.requires:
            return f"it has no pin for {text}"
        if pin and ((requirement.url and not pin.url) or not satisfies(pin.version, str(requirement.specifier))):
            return f"it pins {pin}, but the cell needs {text}"
    return next(
        (f"it pins {by_name[name]}, which the cell leaves out" for name in request.without if name in by_name), None
    )

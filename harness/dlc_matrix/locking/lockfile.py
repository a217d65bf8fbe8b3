"""matrix.lock: every answer that an index gave, under the question that was asked."""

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
# Counts changes in how a project is read. Release 0.1.0 wrote no such key, and ignored uv's settings and bounds.
FIRST_RULES, RULES = 1, 2
_HEADER = "# Written by `dlc-matrix lock`. Commit it; `dlc-matrix lock --upgrade` moves it to newer releases.\n"
_PIN = re.compile(r"([a-z0-9][a-z0-9-]*)==([\w.+!]+)(?: from (\w[\w/-]*)| @ ((?:git\+\w+|https?)://\S+))?")


@dataclass(frozen=True)
class Resolution:
    cells: tuple[str, ...]
    answer: Pins | Conflict
    # The framework's own index did not answer, so its build came from the default index.
    fallback: bool = False
    rules: int = RULES
    # Why the stored answer cannot be trusted, if so. Its pins then only guide the next resolution.
    damage: str | None = None


@dataclass
class Lock:
    choices: dict[str, str | Conflict] = field(default_factory=dict)
    resolutions: dict[ResolveRequest, Resolution] = field(default_factory=dict)
    # For some of the choices, the requirements that held the version back.
    obstacles: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Each cell and platform that this command has resolved anew. It is not stored.
    renewed: set[tuple[str, str]] = field(default_factory=set, compare=False)

    def has_first_rules(self) -> bool:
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
            question: _version(answer) if isinstance(answer, str) else _read_conflict(answer)
            for question, answer in stored.get("choices", {}).items()
        }
        resolutions: dict[ResolveRequest, Resolution] = {}
        for request, resolution in (_read_resolution(entry, stored) for entry in stored.get("resolutions", ())):
            resolutions[request] = _combined(resolutions.get(request, resolution), resolution)
        obstacles = {question: tuple(map(str, texts)) for question, texts in stored.get("held-back", {}).items()}
        return Lock(choices, resolutions, obstacles)
    except FileNotFoundError:
        return Lock()
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UsageError(
            f"cannot read {path}: {cause}; restore it from version control, or delete it and run `dlc-matrix lock`"
        ) from None


def _combined(first: Resolution, second: Resolution) -> Resolution:
    """A merge can keep the entries of both sides for the same inputs."""
    damage = "it has two different entries for this cell" if first.answer != second.answer else None
    cells = tuple(dict.fromkeys((*first.cells, *second.cells)))
    return replace(first, cells=cells, damage=first.damage or second.damage or damage)


def _checksum(request: ResolveRequest, answer: Pins | Conflict) -> str:
    """Two branches may each change some pins, and git would then merge them into a set that was never resolved."""
    return digest(request.requires, request.constraints, str(request.target), _hashable(answer), length=12)


def render_lock(lock: Lock) -> str:
    resolutions = sorted(lock.resolutions.items(), key=lambda item: (item[0].target.platform, item[1].cells))
    choices = {
        question: answer if isinstance(answer, str) else _conflict_fields(answer)
        for question, answer in sorted(lock.choices.items())
    }
    files: dict[str, dict[str, str]] = {}
    for pin in _all_pins(lock):
        files.setdefault(str(pin), {}).update(pin.files)
    parts = [
        _HEADER + tomli_w.dumps({"format": FORMAT}),
        tomli_w.dumps({"choices": choices}),
        *([tomli_w.dumps({"held-back": dict(sorted(lock.obstacles.items()))})] if lock.obstacles else []),
        *("[[resolutions]]\n" + tomli_w.dumps(_resolution_fields(*item)) for item in resolutions),
        "[files]\n" + "".join(_file_lines(files)),
    ]
    return "\n".join(parts)


def hash_lock_entries(lock: Lock) -> dict[str, str]:
    """A hash of each answer, by a hash of its question."""
    answers: dict[str, object] = {question: _hashable(answer) for question, answer in lock.choices.items()}
    answers |= {_identity(request): _hashable(found.answer) for request, found in lock.resolutions.items()}
    return dict(sorted((digest(question, length=12), digest(found, length=12)) for question, found in answers.items()))


def _identity(request: ResolveRequest) -> str:
    """Return the text whose hash identifies a request in results.json.

    Runs can be merged only if these hashes match, so the text must stay the same in every release, whatever the
    classes and fields are called. Fields that release 0.1.0 lacked are added only when they are set.
    """
    target = request.target
    text = (
        f"Inputs(target=Target(platform={target.platform!r}, glibc={target.glibc!r}, python={target.python!r}, "
        f"as_of={target.as_of!r}), requires={request.requires!r}, without={request.without!r}, "
        f"index={request.index!r}, "
        f"constraints={request.constraints!r}, sources={request.sources!r}, unisolated={request.unisolated!r}, "
        f"lowest={request.lowest!r})"
    )
    if request.overrides or request.project_lock:
        text += f"({request.overrides!r}, {request.project_lock!r})"
    return text


def _hashable(answer: str | Pins | Conflict) -> object:
    return (
        "conflict" if isinstance(answer, Conflict) else answer if isinstance(answer, str) else sorted(map(str, answer))
    )


def _all_pins(lock: Lock) -> Iterator[Pin]:
    for resolution in lock.resolutions.values():
        if not isinstance(resolution.answer, Conflict):
            yield from resolution.answer


def _file_lines(files: dict[str, dict[str, str]]) -> Iterator[str]:
    """One line a file, so that a diff shows just the files that came and went."""
    for pin in sorted(files):
        for label, sha in sorted(files[pin].items()):
            yield f'"{pin}"."{label}" = "sha256:{sha}"\n'


def _resolution_fields(request: ResolveRequest, resolution: Resolution) -> dict[str, object]:
    target, answer = request.target, resolution.answer
    checksum = None if resolution.rules == FIRST_RULES else _checksum(request, answer)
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
        **(_conflict_fields(answer) if isinstance(answer, Conflict) else {"packages": list(map(str, answer))}),
    }
    return {key: value for key, value in fields.items() if value}


def _conflict_fields(conflict: Conflict) -> dict[str, object]:
    return {"conflict": conflict.culprits, "detail": conflict.detail}


def _read_conflict(entry: dict[str, Any]) -> Conflict:
    return Conflict(tuple(entry["conflict"]), entry["detail"])


def _read_resolution(entry: dict[str, Any], stored: dict[str, Any]) -> tuple[ResolveRequest, Resolution]:
    target = Target(entry["platform"], entry["glibc"], _version(entry["python"]), entry.get("as-of"))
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
    answer: Pins | Conflict
    if "conflict" in entry:
        answer = _read_conflict(entry)
    else:
        answer = tuple(_read_pin(text, stored["files"].get(text, {}), target) for text in entry["packages"])
    damage = None
    if entry.get("checksum") != _checksum(request, answer):
        damage = None if isinstance(answer, Conflict) else _find_contradiction(request, answer)
        if "checksum" in entry:
            damage = damage or "its pins for this cell were edited or merged after they were resolved"
    return request, Resolution(
        tuple(entry["cells"]), answer, entry.get("fallback", False), entry.get("rules", FIRST_RULES), damage
    )


def _read_pin(text: str, files: dict[str, str], target: Target) -> Pin:
    # These words end up in a requirements file, where anything else could be an option.
    usable = select_usable_files(files, target)
    found = _PIN.fullmatch(text)
    commit = found and (found[4] or "").startswith("git+") and GitSource.parse(found[4]).revision
    if not (found and (usable or commit) and all(re.fullmatch("sha256:[0-9a-f]{64}", sha) for sha in usable.values())):
        raise ValueError(f"the entry for {text} is damaged")
    hashes = {label: sha.removeprefix("sha256:") for label, sha in usable.items()}
    return Pin(found[1], found[2], found[3], hashes, found[4])


def _version(text: str) -> str:
    """A version, with its commit if it comes from git; or the several that were picked."""
    if not re.fullmatch(r"\d[\w.+!]*(@[0-9a-f]{40,64}|( \d[\w.+!]*)*)", text):
        raise ValueError(f'"{text}" is not a version')
    return text


def _find_contradiction(request: ResolveRequest, pins: Pins) -> str | None:
    """Describe the first contradiction. Requirements with markers are not checked."""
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

"""What a package's value in the matrix asks for."""

import dataclasses
import re
from dataclasses import dataclass
from functools import cache

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from dlc_matrix.matrix.document import Invalid
from dlc_matrix.util.git_source import GitSource
from dlc_matrix.util.text import find_nearest

LATEST = "latest"
NONE = "none"
NIGHTLY = "nightly"
OLDEST = "oldest"
_FORMS = (
    'write a release ("4.36.2"), a series ("4.36"), a range (">=4.30,<5"), "oldest", "latest", "nightly", '
    '"none" or "git+https://…@main", and several as a list'
)


@dataclass(frozen=True)
class Wanted:
    text: str  # as typed, normalised
    specifier: str  # as a requirement takes it; empty for any release
    exact: str | None = None
    minor: str | None = None  # known whenever the value cannot leave one minor release
    oldest: bool = False  # the oldest release that fits, not the newest
    git: GitSource | None = None

    @property
    def nightly(self) -> bool:
        return self.text == NIGHTLY


@cache
def wanted(typed: str) -> Wanted:
    if typed.strip().lower().startswith("git+"):
        return _git(typed.strip())
    text = "".join(typed.lower().split())
    if text in (LATEST, "*"):
        return Wanted(LATEST, "")
    if text == NONE:
        return Wanted(NONE, "")
    if text == NIGHTLY:
        return Wanted(NIGHTLY, ">=0.dev0")  # naming a pre-release lets the resolver take one
    if text == OLDEST:
        return Wanted(OLDEST, "", oldest=True)
    if text.startswith(OLDEST):
        span = _range(typed, text.removeprefix(OLDEST))
        return Wanted(OLDEST + span.text, span.specifier, oldest=True)
    if series := re.fullmatch(r"v?(\d+(?:\.\d+)?)(?:\.[*x])?|==(\d+(?:\.\d+)?)\.\*", text):
        prefix = ".".join(str(int(part)) for part in (series[1] or series[2]).split("."))
        return Wanted(prefix, f"=={prefix}.*", minor=prefix if "." in prefix else None)
    try:
        version = Version(text.removeprefix("=="))
    except InvalidVersion:
        return _range(typed, text)
    # "==1.0" keeps its sign, or it would read as the series.
    shown = f"=={version}" if re.fullmatch(r"\d+(\.\d+)?", str(version)) else str(version)
    return Wanted(shown, f"=={version}", exact=str(version), minor=f"{version.major}.{version.minor}")


def _git(typed: str) -> Wanted:
    try:
        source = GitSource.parse(typed)
    except ValueError as error:
        raise Invalid(str(error)) from None
    return Wanted(str(source), "", git=source)


def _range(typed: str, text: str) -> Wanted:
    try:
        if len(SpecifierSet(text)) and "===" not in text:
            return Wanted(text.strip(","), text.strip(","))
    except InvalidSpecifier:
        pass
    word = find_nearest(text, (LATEST, OLDEST, NIGHTLY, NONE))
    raise Invalid(f'"{typed}" is not a version; ' + (f'did you mean "{word}"?' if word else _FORMS))


def narrowed(value: Wanted, pin: str) -> Wanted:
    """The value, held to a DLC's pin or a picked range as far as it leaves room for that."""
    pinned = wanted(pin)
    if value.exact or value.git or value.nightly or (pinned.exact and not fits(pinned.exact, value.specifier)):
        return value
    if pinned.exact:
        return dataclasses.replace(pinned, text=value.text)
    both = ",".join(dict.fromkeys(filter(None, [value.specifier, pinned.specifier])))
    return dataclasses.replace(value, specifier=both)


def floor_of(specifier: str) -> str:
    """Return the lower bounds that a specifier implies, as a specifier. It is empty if there is none."""
    floors = []
    for clause in sorted(SpecifierSet(specifier), key=str):
        if clause.operator in (">=", "~=", "=="):
            floors.append(">=" + clause.version.removesuffix(".*").partition("+")[0])
        elif clause.operator == ">":
            floors.append(str(clause))
    return ",".join(floors)


@cache
def fits(version: str, specifier: str) -> bool:
    return SpecifierSet(specifier).contains(version, prereleases=True)

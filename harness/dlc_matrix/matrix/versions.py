"""Parses the value of a package's axis: a version, a range, a keyword, a git URL, or a table of options."""

import dataclasses
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from dlc_matrix.matrix import values
from dlc_matrix.matrix.document import InvalidValueError
from dlc_matrix.util.git_source import GitSource
from dlc_matrix.util.text import digest, find_nearest, suggest_choice

LATEST = "latest"
NONE = "none"
NIGHTLY = "nightly"
OLDEST = "oldest"
_FORMS = (
    'write a release ("4.36.2"), a series ("4.36"), a range (">=4.30,<5"), "oldest", "latest", "nightly", '
    '"none" or "git+https://…@main", and several as a list'
)


@dataclass(frozen=True)
class VersionSpec:
    """The releases of a package that a matrix value allows."""

    text: str  # The value as written in the matrix, normalised.
    specifier: str  # The PEP 440 specifier. It is empty if any release is allowed.
    exact: str | None = None
    minor: str | None = None  # This is set if all the allowed releases have the same minor version.
    oldest: bool = False  # Whether to choose the oldest allowed release instead of the newest.
    git: GitSource | None = None

    @property
    def nightly(self) -> bool:
        return self.text == NIGHTLY


@cache
def parse_version_spec(written: str) -> VersionSpec:
    if written.strip().lower().startswith("git+"):
        return _parse_git(written.strip())
    text = "".join(written.lower().split())
    if text in (LATEST, "*"):
        return VersionSpec(LATEST, "")
    if text == NONE:
        return VersionSpec(NONE, "")
    if text == NIGHTLY:
        return VersionSpec(NIGHTLY, ">=0.dev0")  # A specifier must name a pre-release for uv to choose one.
    if text == OLDEST:
        return VersionSpec(OLDEST, "", oldest=True)
    if text.startswith(OLDEST):
        allowed = _parse_range(written, text.removeprefix(OLDEST))
        return VersionSpec(OLDEST + allowed.text, allowed.specifier, oldest=True)
    if series := re.fullmatch(r"v?(\d+(?:\.\d+)?)(?:\.[*x])?|==(\d+(?:\.\d+)?)\.\*", text):
        prefix = ".".join(str(int(part)) for part in (series[1] or series[2]).split("."))
        return VersionSpec(prefix, f"=={prefix}.*", minor=prefix if "." in prefix else None)
    try:
        version = Version(text.removeprefix("=="))
    except InvalidVersion:
        return _parse_range(written, text)
    # "==1.0" keeps its operator, because "1.0" alone means the whole series.
    shown = f"=={version}" if re.fullmatch(r"\d+(\.\d+)?", str(version)) else str(version)
    return VersionSpec(shown, f"=={version}", exact=str(version), minor=f"{version.major}.{version.minor}")


def _parse_git(written: str) -> VersionSpec:
    try:
        source = GitSource.parse(written)
    except ValueError as error:
        raise InvalidValueError(str(error)) from None
    return VersionSpec(str(source), "", git=source)


def _parse_range(written: str, text: str) -> VersionSpec:
    try:
        if len(SpecifierSet(text)) and "===" not in text:
            return VersionSpec(text.strip(","), text.strip(","))
    except InvalidSpecifier:
        pass
    word = find_nearest(text, (LATEST, OLDEST, NIGHTLY, NONE))
    raise InvalidValueError(f'"{written}" is not a version; ' + (f'did you mean "{word}"?' if word else _FORMS))


def narrow_to_pin(value: VersionSpec, pin: str) -> VersionSpec:
    """Restrict a version to a DLC's pin or to a picked range. An exact or conflicting version is left as it is."""
    pinned = parse_version_spec(pin)
    if value.exact or value.git or value.nightly or (pinned.exact and not satisfies(pinned.exact, value.specifier)):
        return value
    if pinned.exact:
        return dataclasses.replace(pinned, text=value.text)
    both = ",".join(dict.fromkeys(filter(None, [value.specifier, pinned.specifier])))
    return dataclasses.replace(value, specifier=both)


def get_lower_bounds(specifier: str) -> str:
    """Return the lower bounds that a specifier implies, as a specifier. It is empty if there is none."""
    floors = []
    for clause in sorted(SpecifierSet(specifier), key=str):
        if clause.operator in (">=", "~=", "=="):
            floors.append(">=" + clause.version.removesuffix(".*").partition("+")[0])
        elif clause.operator == ">":
            floors.append(str(clause))
    return ",".join(floors)


@cache
def satisfies(version: str, specifier: str) -> bool:
    return SpecifierSet(specifier).contains(version, prereleases=True)


_LONG_FORM_KEYS = ("version", "range", "pick", "extras", "index", "build-isolation")
PICKS = ("all", "minors", "ends")
_parse_extra = values.pattern_parser(
    r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", 'an extra\'s name, or a list such as ["a", "b"]'
)


@dataclass(frozen=True)
class PackageOptions:
    """The options from a package's long form, which is a table such as { version = "2.5", extras = ["gpu"] }."""

    extras: tuple[str, ...] = ()
    index: str | None = None
    address: str | None = None  # The index's URL, if it was given directly. `index` is then a generated name.
    isolated: bool = True
    pick: str | None = None
    within: str = ""  # The range that `pick` chooses from.


DEFAULT_OPTIONS = PackageOptions()


def parse_long_form(raw: dict[str, Any]) -> list[tuple[str, PackageOptions]]:
    """Return each version that the table asks for, with its options."""
    for key in raw.keys() - _LONG_FORM_KEYS:
        raise InvalidValueError(f'"{key}" is not a key of a package; {suggest_choice(key, _LONG_FORM_KEYS)}')
    options = PackageOptions(
        tuple(sorted({canonicalize_name(_parse_extra(item)) for item in values.as_list(raw.get("extras", []))})),
        *_parse_index(raw.get("index")),
        isolated=values.parse_boolean(raw.get("build-isolation", True)),
    )
    if "range" in raw or "pick" in raw:
        return _parse_range_and_pick(raw, options)
    versions = [
        parse_version_spec(values.parse_scalar(item, "a version"))
        for item in values.as_list(raw.get("version", LATEST))
    ]
    if not versions:
        raise InvalidValueError("an empty list leaves no cells; give a version")
    if options.index and any(version.git for version in versions):
        raise InvalidValueError("a version from git cannot have an index; remove one of them")
    return [(version.text, DEFAULT_OPTIONS if version.text == NONE else options) for version in versions]


def _parse_range_and_pick(raw: dict[str, Any], options: PackageOptions) -> list[tuple[str, PackageOptions]]:
    if "version" in raw or not {"range", "pick"} <= raw.keys():
        raise InvalidValueError('use both range and pick, without version, as in { range = ">=4.40", pick = "minors" }')
    allowed, pick = (
        parse_version_spec(values.parse_scalar(raw["range"], "a range")),
        values.choice_parser(*PICKS)(raw["pick"]),
    )
    if not _has_lower_bound(allowed):
        raise InvalidValueError(f'"{allowed.text}" is not a range with a lower bound; write one such as ">=4.40"')
    options = dataclasses.replace(options, pick=pick, within=allowed.specifier)
    # Like any other range, each end is resolved later for the cell's own Python and framework.
    texts = [parse_version_spec(OLDEST + allowed.specifier).text, allowed.text] if pick == "ends" else [allowed.text]
    return [(text, options) for text in texts]


def _has_lower_bound(allowed: VersionSpec) -> bool:
    plain = not (allowed.exact or allowed.oldest or allowed.nightly)
    return plain and any(one.operator in (">=", ">", "~=", "==") for one in SpecifierSet(allowed.specifier))


def _parse_index(value: object) -> tuple[str | None, str | None]:
    """Return the name of a package's index, and its URL if the value is one."""
    if value is None:
        return None, None
    if "://" in values.parse_text(value):
        address = values.parse_url(value)
        # The name omits any credentials, so that it stays the same when they change.
        return f"index-{digest(address.partition('://')[2].rpartition('@')[2], length=8)}", address
    name = values.parse_index_name(value)
    return None if name == "pypi" else name, None

"""A package's value as a table: { version, extras, index, build-isolation }, or { range, pick }."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from dlc_matrix.matrix import values
from dlc_matrix.matrix.document import Invalid
from dlc_matrix.matrix.versions import LATEST, NONE, OLDEST, Wanted, wanted
from dlc_matrix.util.text import digest, suggest_choice

KEYS = ("version", "range", "pick", "extras", "index", "build-isolation")
PICKS = ("all", "minors", "ends")
_read_extra = values.matching(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", 'an extra\'s name, or a list such as ["a", "b"]')


@dataclass(frozen=True)
class Options:
    extras: tuple[str, ...] = ()
    index: str | None = None
    address: str | None = None  # where the index was given by its address, and so has a made-up name
    isolated: bool = True
    pick: str | None = None
    within: str = ""  # the range that was picked from


PLAIN = Options()


def read_long_form(raw: dict[str, Any]) -> list[tuple[str, Options]]:
    for key in raw.keys() - KEYS:
        raise Invalid(f'"{key}" is not a key of a package; {suggest_choice(key, KEYS)}')
    options = Options(
        tuple(sorted({canonicalize_name(_read_extra(item)) for item in values.several(raw.get("extras", []))})),
        *_index(raw.get("index")),
        isolated=values.boolean(raw.get("build-isolation", True)),
    )
    if "range" in raw or "pick" in raw:
        return _picked(raw, options)
    versions = [wanted(values.scalar(item, "a version")) for item in values.several(raw.get("version", LATEST))]
    if not versions:
        raise Invalid("an empty list leaves no cells; give a version")
    if options.index and any(version.git for version in versions):
        raise Invalid("a version from git has no index; remove one")
    return [(version.text, PLAIN if version.text == NONE else options) for version in versions]


def _picked(raw: dict[str, Any], options: Options) -> list[tuple[str, Options]]:
    if "version" in raw or not {"range", "pick"} <= raw.keys():
        raise Invalid('range and pick go together, and without version, as in { range = ">=4.40", pick = "minors" }')
    span, pick = wanted(values.scalar(raw["range"], "a range")), values.one_of(*PICKS)(raw["pick"])
    if not _has_floor(span):
        raise Invalid(f'"{span.text}" is no range with a lower bound; write one such as ">=4.40"')
    options = dataclasses.replace(options, pick=pick, within=span.specifier)
    # Each end is chosen for the cell's own Python and framework, like any other range.
    texts = [wanted(OLDEST + span.specifier).text, span.text] if pick == "ends" else [span.text]
    return [(text, options) for text in texts]


def _has_floor(span: Wanted) -> bool:
    plain = not (span.exact or span.oldest or span.nightly)
    return plain and any(one.operator in (">=", ">", "~=", "==") for one in SpecifierSet(span.specifier))


def _index(value: object) -> tuple[str | None, str | None]:
    if value is None:
        return None, None
    if "://" in values.text(value):
        address = values.url(value)
        # Without any login, which may change.
        return f"index-{digest(address.partition('://')[2].rpartition('@')[2], length=8)}", address
    name = values.index_name(value)
    return None if name == "pypi" else name, None

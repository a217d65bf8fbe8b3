"""Parsers for single values. Each returns the normalised value or raises `InvalidValueError`."""

import datetime
import re
import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name

from dlc_matrix.catalog.frameworks import AARCH64
from dlc_matrix.matrix import values
from dlc_matrix.matrix.document import InvalidValueError, RawFloat
from dlc_matrix.util.text import suggest_choice

# The values of `split`.
AUTO, MAX_PARTS = "auto", 64

NOW = "now"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def mismatch_error(what: str, found: object) -> InvalidValueError:
    """Return the error for a value that is not of the expected kind."""
    if isinstance(found, list | dict):
        shown = "a list" if isinstance(found, list) else "a table"
    elif isinstance(found, str) and not isinstance(found, RawFloat):
        shown = f'"{found}"'
    else:
        shown = str(found).lower()
    return InvalidValueError(f"expected {what}, found {shown}")


def parse_scalar(value: object, what: str) -> str:
    """Return a string, or an unquoted number as it was written. `what` describes the expected value."""
    if isinstance(value, bool) or not isinstance(value, str | int) or "\0" in str(value):
        raise mismatch_error(what, value)
    return "".join(str(value))  # Joining turns a RawFloat into a plain str.


def parse_text(value: object) -> str:
    if not (found := parse_scalar(value, "text")).strip():
        raise mismatch_error("some text", value)
    return found


def as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def parse_table(
    value: object, example: str, keys: Collection[str] = (), *, required: Collection[str] = ()
) -> dict[str, Any]:
    """Check that the value is a table with only these keys. If `keys` is empty, any key is allowed."""
    if not isinstance(value, dict):
        raise mismatch_error(f"a table, as in {example}", value)
    for key in value:
        if keys and key not in keys:
            raise InvalidValueError(f'"{key}" is not a key here; {suggest_choice(key, keys)}')
    for key in required:
        if key not in value:
            raise InvalidValueError(f"{key} is missing; write it as in {example}")
    return value


def parse_boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise mismatch_error("true or false, without quotes", value)
    return value


def choice_parser(*choices: str, **aliases: str) -> Callable[[object], str]:
    """Return a parser that accepts one of the choices or an alias for one, in any case."""

    def parse(value: object) -> str:
        text = parse_scalar(value, "one of " + ", ".join(choices))
        found = aliases.get(text.strip().lower(), text.strip().lower())
        if found not in choices:
            raise InvalidValueError(f'"{text}" is not a choice; {suggest_choice(text, choices)}')
        return found

    return parse


def pattern_parser(pattern: str, what: str) -> Callable[[object], str]:
    """Return a parser that accepts text which matches a regular expression."""

    def parse(value: object) -> str:
        if not re.fullmatch(pattern, found := parse_scalar(value, what).strip(), re.ASCII):
            raise mismatch_error(what, value)
        return found

    return parse


parse_image = pattern_parser(r"\w[\w.:/@-]*", 'an image such as "ubuntu:22.04"')


def parse_repository(value: object) -> str:
    """Parse an image repository. If only a registry's host is given, the repository is "dlc-matrix"."""
    what = 'a repository without a tag, such as "ghcr.io/team/cells"'
    text = parse_scalar(value, what).strip().removeprefix("https://").removeprefix("http://").rstrip("/")
    part = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
    match = re.fullmatch(rf"(localhost|[\w-]+(?:\.[\w-]+)+|[\w.-]+:\d+)((?:/{part})*)", text, re.ASCII)
    if not match:
        # Without a host, images that contain the project's dependencies would be pushed to Docker Hub.
        raise mismatch_error(f"{what}, with its host and in lower case", value)
    return match[1] + (match[2] or "/dlc-matrix")


def parse_index_name(value: object) -> str:
    return pattern_parser(r"[A-Za-z0-9][\w-]*", "a name from indexes")(value).lower().replace("_", "-")


def parse_package_name(value: object) -> str:
    name = canonicalize_name(pattern_parser(r"[A-Za-z0-9][\w.-]*", "one package's name")(value))
    return "torch" if name == "pytorch" else name


def parse_project(value: object) -> str:
    """Parse a directory with optional extras, in pip's syntax."""
    match = re.fullmatch(r"(?:-e\s+)?([^\[\]]+?)\s*(?:\[([\w\s,.-]*)\])?", parse_text(value).strip())
    if not match:
        raise mismatch_error('a directory with optional extras, such as ".[test]"', value)
    extras = sorted({canonicalize_name(name) for name in re.findall(r"[\w.-]+", match[2] or "")})
    return parse_relative_path(match[1]) + (f"[{','.join(extras)}]" if extras else "")


def count_parser(word: str) -> Callable[[object], str]:
    """Return a parser that accepts a whole number or this word."""

    def parse(value: object) -> str:
        what = f'a whole number or "{word}"'
        found = parse_scalar(value, what).strip().lower().replace("_", "-")
        if not re.fullmatch(rf"[0-9]{{1,4}}|{word}", found):
            raise mismatch_error(what, value)
        return found if found == word else str(int(found))

    return parse


def parse_split(value: object) -> str:
    found = count_parser(AUTO)(value)
    if found != AUTO and not 1 <= int(found) <= MAX_PARTS:
        raise mismatch_error(f'a number of parts from 1 to {MAX_PARTS}, or "{AUTO}"', value)
    return found


def parse_duration(value: object) -> float:
    """Return the duration in seconds."""
    what = 'a duration such as "90s", "20m" or "1h30m"'
    found = "".join(parse_scalar(value, what).lower().split())
    part = r"(\d+(?:\.\d+)?)(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)"
    # A number without a unit is rejected, because it means minutes to GitHub and seconds to pytest.
    if not re.fullmatch(f"(?:{part})+", found):
        raise mismatch_error(what, value)
    total = sum(float(amount) * _SECONDS[unit[0]] for amount, unit in re.findall(part, found))
    if not 0 < total <= 365 * _SECONDS["d"]:
        raise mismatch_error("a duration above zero and under a year", value)
    return total


def parse_size(value: object) -> int:
    """Return the size in bytes."""
    what = 'a size such as "512m" or "16g"'
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt])(?:i?b|i)?", parse_scalar(value, what).strip().lower())
    if not match or not float(match[1]):
        raise mismatch_error(what, value)
    return int(float(match[1]) * _BYTES[match[2]])


def parse_date(value: object) -> str:
    if isinstance(value, datetime.date):
        return value.isoformat()[:10]
    what = f'a date such as "2024-01-15", or "{NOW}"'
    if parse_scalar(value, what).strip().lower() == NOW:
        return NOW
    try:
        return datetime.date.fromisoformat(parse_scalar(value, what).strip()).isoformat()
    except ValueError:
        raise mismatch_error(what, value) from None


def parse_relative_path(value: object) -> str:
    path = PurePosixPath(parse_text(value).strip().replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise mismatch_error("a path inside the directory of the matrix file", value)
    return str(path)


def split_arguments(value: str) -> list[str]:
    try:
        return shlex.split(value)
    except ValueError as error:
        raise InvalidValueError(f"{str(error).lower()}; close the quote, or write a list of arguments") from None


def parse_mount(value: object) -> str:
    found = parse_text(value)
    if not re.fullmatch(r"[^:]+:/[^:]+(:r[ow])?", found):
        raise mismatch_error('"host-path:/cell-path", with ":ro" at the end for read-only', value)
    return found


def parse_url(value: object) -> str:
    found = parse_text(value).strip().rstrip("/")
    try:
        parts = urlsplit(found)
    except ValueError:
        raise mismatch_error("an http or https URL", value) from None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise mismatch_error("an http or https URL", value)
    return found


def parse_count(value: object) -> int:
    if isinstance(value, bool) or not re.fullmatch("[0-9]{1,2}", str(value)):
        raise mismatch_error("a whole number from 0 to 99", value)
    return int(str(value))


RUNNER_KEYS = ("group", "labels")
_parse_runner_label = values.pattern_parser(
    r"[^\x00-\x1f,]{1,256}", 'one label, or a list such as ["self-hosted", "gpu"]'
)


@dataclass(frozen=True)
class Runners:
    """The value of `runs-on`: the GitHub Actions runners that may run a cell."""

    labels: tuple[str, ...] = ()
    group: str | None = None

    def for_workflow(self) -> object:
        """Return the value for `runs-on` in a workflow's job."""
        if self.group:
            return {"group": self.group, **({"labels": list(self.labels)} if self.labels else {})}
        return list(self.labels)


GPU_RUNNERS = Runners(("self-hosted", "linux", "gpu"))
CPU_RUNNERS = Runners(("ubuntu-latest",))
ARM_GPU_RUNNERS = Runners(("self-hosted", "linux", "ARM64", "gpu"))
ARM_CPU_RUNNERS = Runners(("ubuntu-24.04-arm",))


def choose_default_runners(platform: str | None, *, gpus: bool) -> Runners:
    if platform == AARCH64:
        return ARM_GPU_RUNNERS if gpus else ARM_CPU_RUNNERS
    return GPU_RUNNERS if gpus else CPU_RUNNERS


def parse_runners(value: object) -> Runners:
    raw = values.parse_table(value, "", RUNNER_KEYS) if isinstance(value, dict) else {"labels": value}
    labels = tuple(dict.fromkeys(map(_parse_runner_label, values.as_list(raw.get("labels", [])))))
    if not (labels or "group" in raw):
        raise values.mismatch_error('at least one label, or { group = "…" }', value)
    return Runners(labels, values.parse_text(raw["group"]).strip() if "group" in raw else None)

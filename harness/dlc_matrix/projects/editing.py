"""Changes the version specifier of one dependency in pyproject.toml, and no other byte of the file."""

import copy
import functools
import operator
import re
import tomllib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from dlc_matrix.errors import UsageError
from dlc_matrix.projects import poetry_tables
from dlc_matrix.projects.files import Table, as_list, get_table, report_malformed
from dlc_matrix.util.files import write_atomically
from dlc_matrix.util.text import join_names

Keys = tuple[str | int, ...]
# The part of a requirement before its specifier, and the specifier without any parentheses around it.
_REQUIREMENT = re.compile(r"(?P<name>\s*[\w.-]+(?:\s*\[[^\]]*\])?(?:\s*\(?\s*(?=[<>=!~]))?)(?P<old>(?:[^;)]*[^;)\s])?)")
_BY_HAND = "leave out --write, and copy the specifier by hand"


@dataclass(frozen=True)
class Entry:
    """One place where the file requires the package."""

    keys: Keys
    text: str  # A requirement, or in Poetry's tables only a version constraint.
    requirement: Requirement
    is_runtime: bool

    @property
    def table(self) -> str:
        return ".".join(key for key in self.keys if isinstance(key, str))

    @property
    def is_poetry(self) -> bool:
        return self.keys[:2] == ("tool", "poetry")


@dataclass(frozen=True)
class Edit:
    table: str
    before: str
    after: str


class RequirementEditor:
    """Reads the file and chooses the entries to change. It raises UsageError if there are none."""

    def __init__(
        self, path: Path, package: str, applies: Callable[[Requirement], bool], installed: Collection[Requirement]
    ) -> None:
        """`applies` tells whether a requirement's marker holds in the cell. `installed` are the cell's requirements."""
        self.path = path
        try:
            self._text = path.read_bytes().decode()
            self._document = _parse(self._text)
        except OSError as error:
            raise UsageError(f"--write cannot read {path}: {error.strerror}; {_BY_HAND}") from None
        except ValueError as error:
            raise UsageError(f"--write needs {path} to be valid TOML in UTF-8 ({error}); correct the file") from None
        with report_malformed(str(path)):
            entries = [*_list_standard_entries(self._document, package), *_list_poetry_entries(self._document, package)]
        self._chosen = self._choose(package, [entry for entry in entries if applies(entry.requirement)], installed)
        # The entries that limit the package's version too, and that stay as they are.
        self.kept = [entry for entry in entries if entry not in self._chosen and entry.requirement.specifier]

    def _choose(self, package: str, entries: list[Entry], installed: Collection[Requirement]) -> list[Entry]:
        """Prefer the runtime dependencies, and then the extras and groups that the cell installs."""
        if not entries:
            raise UsageError(
                f"--write found no requirement on {package} for this cell in {self.path}; add one there, or {_BY_HAND}"
            )
        used = [entry for entry in entries if any(_is_same(entry.requirement, other) for other in installed)]
        chosen = [entry for entry in entries if entry.is_runtime] or used or entries
        if not used and not chosen[0].is_runtime and len({entry.requirement.specifier for entry in chosen}) > 1:
            tables = join_names(dict.fromkeys(entry.table for entry in chosen))
            raise UsageError(
                f"--write cannot choose between the requirements on {package} in {tables}, as the cell installs none "
                f"of them; add the extra to the cell's project, or {_BY_HAND}"
            )
        if any(entry.requirement.url for entry in chosen):
            raise UsageError(f"{self.path} takes {package} from a URL, which can have no specifier; {_BY_HAND}")
        # A bare name in a group or an extra needs no bounds if another entry has them.
        return [entry for entry in chosen if entry.is_runtime or entry.requirement.specifier] or chosen

    def render(self, specifier: str) -> tuple[str, list[Edit]]:
        """Return the new text of the file, and what changed in it."""
        text, expected, edits = self._text, copy.deepcopy(self._document), []
        for entry in self._chosen:
            if entry.requirement.specifier == SpecifierSet(specifier):
                continue
            old, new = _rewrite(entry, specifier)
            after = entry.text.replace(old, new, 1)
            container: Any = functools.reduce(operator.getitem, entry.keys[:-1], expected)  # type: ignore[arg-type]
            container[entry.keys[-1]] = after
            replaced = _replace_value(text, old, new, expected)
            if replaced is None:
                raise UsageError(f"--write cannot edit {entry.table} in {self.path}, as it has escapes; {_BY_HAND}")
            text = replaced
            edits.append(Edit(entry.table, entry.text, after))
        return text, edits

    def write(self, specifier: str) -> list[Edit]:
        text, edits = self.render(specifier)
        if edits:
            try:
                write_atomically(self.path.resolve(), text, keep_mode=True)
            except OSError as error:
                raise UsageError(f"cannot write {self.path}: {error.strerror}; copy the specifier by hand") from None
        return edits


def _parse(text: str) -> Table:
    # Floats stay text, so that a document with nan equals itself.
    return tomllib.loads(text.removeprefix("\ufeff"), parse_float=lambda number: (number,))


def _is_same(one: Requirement, other: Requirement) -> bool:
    """Markers are left out, because the project's readers rewrite them."""
    return (one.extras, one.specifier, one.url) == (other.extras, other.specifier, other.url)


def _list_standard_entries(document: Table, package: str) -> Iterator[Entry]:
    runtime = ("project", "dependencies")
    groups = (("project", "optional-dependencies"), ("dependency-groups",), ("tool", "pdm", "dev-dependencies"))
    lists = [runtime, *((*keys, name) for keys in groups for name in get_table(document, *keys))]
    for keys in (*lists, ("tool", "uv", "dev-dependencies")):
        for index, text in enumerate(get_table(document, *keys[:-1]).get(keys[-1], ())):
            try:
                requirement = Requirement(text if isinstance(text, str) else "")
            except InvalidRequirement:
                continue  # an included group, or one of PDM's editable paths
            if canonicalize_name(requirement.name) == package:
                yield Entry((*keys, index), text, requirement, keys == runtime)


def _list_poetry_entries(document: Table, package: str) -> Iterator[Entry]:
    poetry = ("tool", "poetry")
    runtime = (*poetry, "dependencies")
    groups = [(*poetry, "group", name, "dependencies") for name in get_table(document, *poetry, "group")]
    for table in (runtime, (*poetry, "dev-dependencies"), *groups):
        for name, value in get_table(document, *table).items():
            for index, item in enumerate(as_list(value) if canonicalize_name(name) == package else ()):
                keys: Keys = (*table, name, index) if isinstance(value, list) else (*table, name)
                if isinstance(item, str) or "version" in item:
                    [requirement] = map(Requirement, poetry_tables.to_requirements({name: item}, []))
                    keys, text = (keys, item) if isinstance(item, str) else ((*keys, "version"), item["version"])
                    yield Entry(keys, text, requirement, table == runtime)


def _rewrite(entry: Entry, specifier: str) -> tuple[str, str]:
    """Return the start of the entry up to the end of its specifier, before and after. Spaces stay in the same style."""
    match = None if entry.is_poetry else _REQUIREMENT.match(entry.text)
    name, old = (match["name"], match["old"]) if match else ("", entry.text)
    space = " " if re.search(r"[<>=] ", old) else ""
    separator = ", " if ", " in old or (space and "," not in old) else ","
    clauses = (re.sub(r"^[<>=!]+", rf"\g<0>{space}", clause) for clause in specifier.split(","))
    return name + old, name + separator.join(clauses)


def _replace_value(text: str, old: str, new: str, expected: Table) -> str | None:
    """Replace the one occurrence of `old` that turns the document into `expected`.

    The same text may also be in a comment or another table. Parsing each attempt tells them apart, and proves that
    nothing else has changed.
    """
    for match in re.finditer(rf"""(?<=["'\n]){re.escape(old)}""", text):
        attempt = text[: match.start()] + new + text[match.end() :]
        try:
            if _parse(attempt) == expected:
                return attempt
        except tomllib.TOMLDecodeError:
            continue
    return None

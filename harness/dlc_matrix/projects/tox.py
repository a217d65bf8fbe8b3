"""Reads tox's environments, from tox.ini, setup.cfg, tox.toml and pyproject.toml."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from packaging.utils import canonicalize_name

from dlc_matrix.projects import pyproject, requirement_files, tox_ini
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import Table, as_list, get_relative_name, get_table, parse_ini, read_text, read_toml
from dlc_matrix.projects.model import Source

# In the order in which tox looks for them.
FILES = ("tox.ini", "setup.cfg", pyproject.FILE, "tox.toml")
# Selects the base environment in pyproject.toml, where the file's name alone means the project's dependencies.
_BASE = "tox"
_PYTHON_FACTOR = re.compile(r"py(py)?[\d.]*|3\.\d+t?")
_INSTALL = re.compile(r"\b(pip3? install|poetry install|uv sync|pdm (install|sync))\b")
# Every cell has pip and setuptools, and `project` installs the project itself.
_ROUTINE_INSTALL = re.compile(r"(\S+ -m )?pip3? install( +(-U|--upgrade|-q|-e|pip|setuptools|\.))+")


class _Configuration(Protocol):
    def names(self) -> list[str]: ...
    def has(self, name: str) -> bool: ...
    def lines(self, name: str, key: str, python: str) -> list[str]: ...


class _Ini:
    def __init__(self, sections: tox_ini.Sections) -> None:
        self._sections = sections

    def names(self) -> list[str]:
        return list(
            dict.fromkeys([*tox_ini.find_named_sections(self._sections), *tox_ini.list_env_names(self._sections)])
        )

    def has(self, name: str) -> bool:
        known = tox_ini.find_conditional_factors(self._sections).union(*(other.split("-") for other in self.names()))
        return all(factor in known or _PYTHON_FACTOR.fullmatch(factor) for factor in name.split("-"))

    def lines(self, name: str, key: str, python: str) -> list[str]:
        factors = {*name.split("-"), "linux"}
        if python and not any(_PYTHON_FACTOR.fullmatch(factor) and factor != "py" for factor in factors):
            factors |= {"py", "py3", python, f"py{python}", f"py{python.replace('.', '')}"}
        return tox_ini.evaluate_setting(self._sections, name, factors, key)


class _Toml:
    def __init__(self, table: Table) -> None:
        self._table = table

    def names(self) -> list[str]:
        listed = [name for name in self._table.get("env_list", ()) if isinstance(name, str)]
        return list(dict.fromkeys([*get_table(self._table, "env"), *listed]))

    def has(self, name: str) -> bool:
        return name in self.names() or bool(_PYTHON_FACTOR.fullmatch(name))

    def lines(self, name: str, key: str, python: str) -> list[str]:
        return list(self._flatten(self._value(name, key), 0))

    def _value(self, name: str, key: str) -> Any:
        return get_table(self._table, "env", name).get(key, get_table(self._table, "env_run_base").get(key, []))

    def _flatten(self, value: Any, depth: int) -> Iterator[str]:
        if depth > 20:
            raise ValueError("a reference refers to itself")
        for item in as_list(value):
            if isinstance(item, list):
                yield " ".join(self._flatten(item, depth + 1))
            elif not isinstance(item, dict):
                yield str(item)
            elif "replace" in item:
                yield from self._flatten(self._replacement(item), depth + 1)
            else:
                for name, text in item.items():
                    yield f"{name}={'{computed}' if isinstance(text, dict) else text}"

    def _replacement(self, item: Table) -> Any:
        if item["replace"] == "ref" and "of" in item:
            *tables, key = item["of"][2:] if item["of"][:2] == ["tool", "tox"] else item["of"]
            return get_table(self._table, *tables)[key]
        if item["replace"] == "ref":
            return self._value(item["env"], item["key"])
        if item["replace"] == "env":
            return f"{{env:{item['name']}:{item.get('default', '')}}}"
        return item.get("default", []) if item["replace"] == "posargs" else f"{{replace = {item['replace']}}}"


def _load(root: Path, path: Path) -> _Configuration | None:
    origin = get_relative_name(root, path)
    if path.suffix in (".ini", ".cfg"):
        sections = parse_ini(read_text(root, path), origin)
        return _Ini(sections) if any(title.startswith("testenv") for title in sections) else None
    if path.name not in FILES:
        return None
    document = read_toml(root, path)
    table = get_table(document, "tool", "tox") if path.name == pyproject.FILE else document
    if "legacy_tox_ini" in table:
        return _Ini(parse_ini(table["legacy_tox_ini"], origin))
    return _Toml(table) if table else None


def find(root: Path) -> Iterator[Source]:
    for file in FILES:
        configuration = _load(root, root / file) if (root / file).is_file() else None
        if configuration is None:
            continue
        for name in ("", *configuration.names()):
            keys = ("deps", "commands", "extras", "dependency_groups")
            settings = " ".join(line for key in keys for line in configuration.lines(name, key, ""))
            if not settings or name.startswith(".") or "dlc-matrix" in settings:
                continue
            selector = name or (_BASE if file == pyproject.FILE else "")
            is_for_tests = name in ("", "py", "py3") and re.search(r"py\.?test", settings)
            purpose = "test" if is_for_tests else canonicalize_name(name or "default")
            yield Source(f"{file}:{selector}" if selector else file, purpose)


def read(collector: Collector, path: Path, selector: str) -> bool:
    configuration = _load(collector.root, path)
    name = "" if selector == _BASE else selector
    if configuration is None or (name and not configuration.has(name)):
        return False
    origin = collector.get_name(path) + (f":{selector}" if selector else "")

    def lines(key: str) -> list[str]:
        return configuration.lines(name, key, collector.interpreter.series)

    def words(key: str) -> list[str]:
        return re.findall(r"[^\s,]+", tox_ini.substitute(" ".join(lines(key))))

    for line in (*lines("deps"), *(f"-c {file}" for file in words("constraints"))):
        if re.search(r"(?<!\$)\{", text := tox_ini.substitute(line).strip()):
            collector.warn(origin, f"{line} is left out, because only tox can evaluate it")
        elif text:
            requirement_files.read_line(collector, text, origin, path)
    for group in words("dependency_groups"):
        pyproject.add_group(collector, path.with_name(pyproject.FILE), group)
    # tox installs no extras where it does not install the package.
    skips_package = [word.lower() for word in (*words("skip_install"), *words("package"))]
    if (extras := words("extras")) and not {"true", "skip"}.intersection(skips_package):
        collector.add_local(path.parent, extras, origin, install=False)
    _read_variables(collector, lines("set_env"), origin)
    for command in (*lines("commands_pre"), *lines("commands")):
        if _INSTALL.search(command) and not _ROUTINE_INSTALL.fullmatch(command.strip()):
            collector.warn(origin, f"`{command}` is not run; name what it installs in requirements")
    return True


def _read_variables(collector: Collector, lines: list[str], origin: str) -> None:
    for line in lines:
        name, equals, value = (part.strip() for part in line.partition("="))
        if equals and "{" not in value and name != "file":
            collector.add_variable(name, value, origin)
        elif not name.startswith("COVERAGE_"):  # These only tell coverage.py where tox keeps its files.
            collector.warn(origin, f"{name} in set_env is computed by tox and is not set; set it with env")

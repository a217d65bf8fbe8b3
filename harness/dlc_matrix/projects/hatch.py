"""Reads hatch's environments, from pyproject.toml and hatch.toml."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from dlc_matrix.projects import pyproject
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import Table, get_strings, get_table, read_optional_toml
from dlc_matrix.projects.model import Source

FILE = "hatch.toml"
# The packages from `hatch test` that tests may rely on. An environment's own dependencies replace them.
_BUILT_IN = {"hatch-test": {"dependencies": ["pytest", "pytest-mock", "pytest-rerunfailures"]}}


def _read_environments(root: Path, directory: Path) -> tuple[str, Table]:
    """Return the name of the file that defines the environments, and their tables."""
    if own := get_table(read_optional_toml(root, directory / FILE), "envs"):
        return FILE, own
    return pyproject.FILE, get_table(read_optional_toml(root, directory / pyproject.FILE), "tool", "hatch", "envs")


def _apply_templates(environments: Table, name: str, seen: tuple[str, ...] = ()) -> Table:
    own = {**_BUILT_IN.get(name, {}), **get_table(environments, name)}
    template = own.get("template", name if own.get("detached") or name.startswith("hatch-") else "default")
    if template in (name, *seen):
        return own
    inherited = _apply_templates(environments, template, (*seen, name))
    return {**inherited, **own, "env-vars": {**get_table(inherited, "env-vars"), **get_table(own, "env-vars")}}


def find(root: Path) -> Iterator[Source]:
    file, environments = _read_environments(root, root)
    for name in sorted(environments, key=lambda name: name == "default"):
        is_for_tests = name == "hatch-test" or (name == "default" and "pytest" in str(environments[name]))
        yield Source(f"{file}:{name}", "test" if is_for_tests else canonicalize_name(name))


def read(collector: Collector, path: Path, selector: str) -> bool:
    if path.name not in (FILE, pyproject.FILE):
        return False
    file, environments = _read_environments(collector.root, path.parent)
    names = {canonicalize_name(name): name for name in environments}
    name = names.get(canonicalize_name(selector or "default"))
    if name is None:
        return False
    environment = _apply_templates(environments, name)
    origin = f"{collector.get_name(path.with_name(file))}:{name}"
    texts = []
    for text in (*get_strings(environment, "dependencies"), *get_strings(environment, "extra-dependencies")):
        if "{matrix:" in (expanded := _expand(text)):
            collector.warn(origin, f"{text} depends on hatch's matrix and is left out; make it an axis of the matrix")
        else:
            texts.append(expanded)
    pyproject.add_requirements(collector, path.parent, texts, origin)
    for group in get_strings(environment, "dependency-groups"):
        pyproject.add_group(collector, path.with_name(pyproject.FILE), group)
    if features := get_strings(environment, "features"):
        collector.add_local(path.parent, features, origin, install=False)
    for variable, value in get_table(environment, "env-vars").items():
        if "{" in str(value):
            collector.warn(origin, f"the variable {variable} is computed by hatch and is not set; set it with env")
        else:
            collector.add_variable(variable, str(value), origin)
    if re.fullmatch(r"3\.\d+", str(environment.get("python"))):
        collector.python = f"=={environment['python']}.*"
    for key in ("overrides", "pre-install-commands", "post-install-commands", "workspace"):
        if environment.get(key):
            collector.warn(origin, f"hatch's {key} is not applied")
    return True


def _expand(text: str) -> str:
    text = re.sub(r"\{env:(\w+):([^{}]*)\}", lambda match: os.environ.get(match[1], match[2]), text)
    return re.sub(r"\{matrix:\w+:([^{}]*)\}", r"\1", text)

"""Reads hatch's environments, from pyproject.toml and hatch.toml."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from dlc_matrix.projects import pyproject
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import Table, read_optional_toml, strings_at, table_at
from dlc_matrix.projects.model import Source

FILE = "hatch.toml"
# What `hatch test` installs that a test can depend on, unless the environment lists its own dependencies.
_BUILT_IN = {"hatch-test": {"dependencies": ["pytest", "pytest-mock", "pytest-rerunfailures"]}}


def _environments(root: Path, folder: Path) -> tuple[str, Table]:
    """Return the name of the file that defines the environments, and their tables."""
    if own := table_at(read_optional_toml(root, folder / FILE), "envs"):
        return FILE, own
    return pyproject.FILE, table_at(read_optional_toml(root, folder / pyproject.FILE), "tool", "hatch", "envs")


def _with_templates(environments: Table, name: str, seen: tuple[str, ...] = ()) -> Table:
    own = {**_BUILT_IN.get(name, {}), **table_at(environments, name)}
    template = own.get("template", name if own.get("detached") or name.startswith("hatch-") else "default")
    if template in (name, *seen):
        return own
    inherited = _with_templates(environments, template, (*seen, name))
    return {**inherited, **own, "env-vars": {**table_at(inherited, "env-vars"), **table_at(own, "env-vars")}}


def find(root: Path) -> Iterator[Source]:
    file, environments = _environments(root, root)
    for name in sorted(environments, key=lambda name: name == "default"):
        is_for_tests = name == "hatch-test" or (name == "default" and "pytest" in str(environments[name]))
        yield Source(f"{file}:{name}", "test" if is_for_tests else canonicalize_name(name))


def read(into: Collector, path: Path, selector: str) -> bool:
    if path.name not in (FILE, pyproject.FILE):
        return False
    file, environments = _environments(into.root, path.parent)
    names = {canonicalize_name(name): name for name in environments}
    name = names.get(canonicalize_name(selector or "default"))
    if name is None:
        return False
    environment = _with_templates(environments, name)
    origin = f"{into.name_of(path.with_name(file))}:{name}"
    texts = []
    for text in (*strings_at(environment, "dependencies"), *strings_at(environment, "extra-dependencies")):
        if "{matrix:" in (expanded := _expand(text)):
            into.warn(origin, f"{text} depends on hatch's matrix and is left out; make it an axis of the matrix")
        else:
            texts.append(expanded)
    pyproject.add_requirements(into, path.parent, texts, origin)
    for group in strings_at(environment, "dependency-groups"):
        pyproject.add_group(into, path.with_name(pyproject.FILE), group)
    if features := strings_at(environment, "features"):
        into.add_local(path.parent, features, origin, install=False)
    for variable, value in table_at(environment, "env-vars").items():
        if "{" in str(value):
            into.warn(origin, f"the variable {variable} is computed by hatch and is not set; set it with env")
        else:
            into.add_variable(variable, str(value), origin)
    if re.fullmatch(r"3\.\d+", str(environment.get("python"))):
        into.python = f"=={environment['python']}.*"
    for key in ("overrides", "pre-install-commands", "post-install-commands", "workspace"):
        if environment.get(key):
            into.warn(origin, f"hatch's {key} is not applied")
    return True


def _expand(text: str) -> str:
    text = re.sub(r"\{env:(\w+):([^{}]*)\}", lambda found: os.environ.get(found[1], found[2]), text)
    return re.sub(r"\{matrix:\w+:([^{}]*)\}", r"\1", text)

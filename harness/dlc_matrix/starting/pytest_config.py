"""Reads the parts of pytest's configuration that say where the tests are and which plugins they need."""

import contextlib
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name

from dlc_matrix.catalog.modules import find_plugins
from dlc_matrix.projects.files import Table, get_table, parse_ini, read_text, read_toml, report_malformed

# In the order in which pytest looks for them, each with the sections that hold its settings.
_FILES = {
    "pytest.toml": ["pytest"],
    ".pytest.toml": ["pytest"],
    "pytest.ini": ["pytest"],
    ".pytest.ini": ["pytest"],
    "pyproject.toml": ["tool.pytest.ini_options", "tool.pytest"],
    "tox.ini": ["pytest"],
    "setup.cfg": ["tool:pytest"],
}
# Options of pytest and its plugins that turn source files, documents or notebooks into tests.
_COLLECTING_OPTION = re.compile(
    r"--(doctest-(modules|glob|plus|rst|cython)|xdoctest(-modules|-glob)?|nbval(-lax)?|nbmake|markdown-docs|codeblocks"
    r"|mypy|ruff(-format)?|flake8|flakes|pylint|black|isort|pycodestyle|pydocstyle)"
)


@dataclass(frozen=True)
class PytestConfig:
    settings: Table = field(default_factory=dict)

    def words(self, key: str) -> list[str]:
        """Return a setting that pytest splits as a shell would."""
        value = self.settings.get(key, [])
        if isinstance(value, list):
            return [str(item) for item in value]
        with contextlib.suppress(ValueError):  # pytest reports an unclosed quote itself
            return shlex.split(str(value))
        return []

    @property
    def test_patterns(self) -> list[str]:
        return self.words("python_files") or ["test_*.py", "*_test.py"]

    @property
    def ignored(self) -> list[str]:
        """The paths and globs that pytest does not collect from."""
        options = " ".join(self.words("addopts"))
        return [path.strip("/") for path in re.findall(r"--ignore(?:-glob)?[= ](\S+)", options)]

    @property
    def own_marks(self) -> set[str]:
        markers = self.settings.get("markers", [])
        lines = markers if isinstance(markers, list) else str(markers).splitlines()
        return {re.split(r"[:(]", str(line))[0].strip() for line in lines}

    @property
    def options(self) -> list[str]:
        return [word.partition("=")[0] for word in self.words("addopts")]

    @property
    def collecting_options(self) -> list[str]:
        """The options that make pytest collect more than test modules."""
        return list(filter(_COLLECTING_OPTION.fullmatch, dict.fromkeys(self.options)))

    @property
    def plugins(self) -> set[str]:
        required = {canonicalize_name(re.split(r"[^\w.-]", word)[0]) for word in self.words("required_plugins")}
        return find_plugins("option", self.options) | find_plugins("setting", self.settings) | (required - {""})


def read_pytest_config(root: Path) -> PytestConfig:
    for name, sections in _FILES.items():
        path = root / name
        if not path.is_file():
            continue
        with report_malformed(name):
            if path.suffix == ".toml":
                tables = [get_table(read_toml(root, path), *section.split(".")) for section in sections]
            else:
                tables = [parse_ini(read_text(root, path), name).get(section, {}) for section in sections]
        if any(tables) or "pytest" in name:
            return PytestConfig(next(filter(None, tables), {}))
    return PytestConfig()

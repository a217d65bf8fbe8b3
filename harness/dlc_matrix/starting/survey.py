"""What a repository says that its tests need."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from dlc_matrix.projects.declarations import Declarations
from dlc_matrix.projects.files import read_toml
from dlc_matrix.projects.model import Dependency, Undeclared

# In the order of preference. "dev" often holds much else.
_TEST_NAMES = ("test", "tests", "testing", "dev")
_TEST_FILES = (
    *("requirements-{}.txt", "requirements_{}.txt", "{}-requirements.txt", "{}_requirements.txt"),
    *("requirements/{}.txt", "requirements/_{}.txt", "{}/requirements.txt"),
)
_BASE_FILES = ("requirements.txt", "requirements/base.txt", "requirements/main.txt")
# What tests most often import without anyone having declared it, by module.
_TAKEN_FOR_GRANTED = {
    **{name: name for name in ("numpy", "scipy", "pandas", "matplotlib", "hypothesis", "parameterized")},
    "sklearn": "scikit-learn",
    "PIL": "pillow",
    "yaml": "pyyaml",
}
_FRAMEWORK_EXTRAS = ("torch", "pytorch")


@dataclass
class Survey:
    settings: dict[str, object] = field(default_factory=dict)
    needs: list[Dependency] = field(default_factory=list)
    python: str = ""
    notes: list[str] = field(default_factory=list)


def survey(root: Path, declarations: Declarations) -> Survey:
    found = Survey()
    pyproject = read_toml(root, root / "pyproject.toml") if (root / "pyproject.toml").is_file() else {}
    extras: list[str] = []
    files: list[str] = []
    project = None
    if (root / "setup.py").is_file() or pyproject.keys() & {"project", "build-system"}:
        try:
            project = declarations.project(".")
        except Undeclared as problem:
            found.notes.append(problem.message)
    groups = pyproject.get("dependency-groups", {})
    for name in _TEST_NAMES:
        if project and name in project.requires:
            extras = [name]
        elif name in groups:
            files = [f"pyproject.toml:{name}"]
        else:
            files = [path for pattern in _TEST_FILES if (root / (path := pattern.format(name))).is_file()][:1]
        if extras or files:
            break
    if project:
        extras += [name for name in _FRAMEWORK_EXTRAS if name in project.requires]
        found.settings["project"] = f".[{','.join(extras)}]" if extras else "."
        found.needs, found.python = project.needs(extras), project.python
    if not (project and project.requires[""]):
        files = [*[path for path in _BASE_FILES if (root / path).is_file()][:1], *files]
    if files:
        found.settings["requirements"] = files
        found.needs += [one for entry in files for one in declarations.read(entry).dependencies]
    if (folders := [name for name in ("tests", "test") if (root / name).is_dir()]) and not _has_testpaths(root):
        found.settings["tests"] = folders[:1]
    imported = {_TAKEN_FOR_GRANTED.get(module) for folder in folders[:1] for module in _imports(root / folder)}
    if undeclared := sorted(filter(None, imported - {one.requirement.name for one in found.needs})):
        found.settings["packages"] = dict.fromkeys(undeclared, "latest")
    return found


def _imports(folder: Path) -> set[str]:
    texts = (path.read_text(errors="replace") for path in folder.rglob("*.py") if path.is_file())
    return {module for text in texts for module in re.findall(r"^(?:import|from) (\w+)", text, re.M)}


def _has_testpaths(root: Path) -> bool:
    paths = [root / name for name in ("pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")]
    return any(path.is_file() and b"testpaths" in path.read_bytes() for path in paths)

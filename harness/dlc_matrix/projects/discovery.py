"""Decides whether a repository can be installed as a package, so that `project` can name it."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from dlc_matrix.host.snapshot import select_contents
from dlc_matrix.projects.files import Table, get_table, parse_ini, read_optional_toml, read_text, report_malformed
from dlc_matrix.projects.metadata import get_backend, is_package

# setuptools ignores these names when it looks for the single package or module of a flat layout.
_RESERVED = "[._]* benchmark benchmarks build example examples exercise exercises manage scripts tasks test tests"
_RESERVED_DIRECTORIES = (
    f"{_RESERVED} bin changelog ci debian dist doc docs documentation env fabfile htmlcov manpages news newsfragments "
    "python requirements site_scons tools unit_test unit_tests util utils venv"
).split()
_RESERVED_MODULES = (
    f"{_RESERVED} [Ss][Cc]onstruct conanfile conftest dodo fabfile noxfile pavement setup toxfile"
).split()
_SETUP_CALL = re.compile(r"setuptools|distutils|skbuild|\bsetup\(")


def is_installable(root: Path) -> bool:
    """Tell whether `pip install .` is meant to work here, without running the build backend."""
    with report_malformed("pyproject.toml"):
        document = read_optional_toml(root, root / "pyproject.toml")
        if not is_package(document):
            return False
        backend = get_backend(root, document)
        tools = get_table(document, "tool")
        name = get_table(document, "project").get("name") or get_table(tools, "poetry").get("name", "")
        if backend.startswith("setuptools"):
            return _setuptools_accepts(root, document)
        configured = {
            "hatchling": re.search(r"'(packages|include|only-include|force-include|bypass-selection)'", str(tools)),
            "poetry": get_table(tools, "poetry").get("packages"),
            "flit_core": tools.get("flit", {}).keys() & {"module", "metadata"},
            "uv_build": get_table(tools, "uv", "build-backend"),
        }
        return bool(configured.get(backend.partition(".")[0], True)) or _has_module(root, name)


def _has_module(root: Path, project: str) -> bool:
    """Most backends look for a package or module that is named after the project."""
    name = re.sub(r"[-_.]+", "_", project).lower()
    candidates = [*root.glob("*"), *root.glob("src/*"), *(path.parent for path in root.glob("*/*/__init__.py"))]
    namespace = project.replace(".", "/")
    return any(path.name.lower() in (name, f"{name}.py") for path in candidates) or (
        "/" in namespace and any((directory / namespace).is_dir() for directory in (root, root / "src"))
    )


def discovers_flat_layout(root: Path) -> bool:
    """Tell whether setuptools takes each top-level directory for a package, so that a new one breaks the build."""
    document = read_optional_toml(root, root / "pyproject.toml")
    is_setuptools = get_backend(root, document).startswith("setuptools")
    return is_setuptools and not (root / "src").is_dir() and not _lists_packages(root, document)


def _read_setup_files(root: Path) -> tuple[str, Mapping[str, Mapping[str, str]]]:
    script = read_text(root, root / "setup.py") if (root / "setup.py").is_file() else ""
    config = parse_ini(read_text(root, root / "setup.cfg"), "setup.cfg") if (root / "setup.cfg").is_file() else {}
    return script, config


def _lists_packages(root: Path, document: Table) -> bool:
    script, config = _read_setup_files(root)
    keys = {*get_table(document, "tool", "setuptools"), *config.get("options", {}), *config.get("files", {})}
    if {key.replace("_", "-") for key in keys} & {"packages", "py-modules", "package-dir", "ext-modules"}:
        return True
    return bool(
        _SETUP_CALL.search(script) and re.search(r"packages|py_modules|package_dir|ext_modules|pbr|\*\*", script)
    )


def _setuptools_accepts(root: Path, document: Table) -> bool:
    script, config = _read_setup_files(root)
    has_script = bool(_SETUP_CALL.search(script))
    if not (has_script or "name" in get_table(document, "project") or "name" in config.get("metadata", {})):
        return False
    if _lists_packages(root, document):
        return True
    declared = has_script or "build-system" in document
    if (root / "src").is_dir():
        return declared or any(root.glob("src/*/__init__.py"))
    ignored = select_contents(root, []).ignored
    paths = [path for path in root.iterdir() if path.name not in ignored]
    if directories := _filter_reserved((path.name for path in paths if path.is_dir()), _RESERVED_DIRECTORIES):
        return len(directories) == 1 and (declared or (root / directories[0] / "__init__.py").is_file())
    modules = _filter_reserved((path.stem for path in paths if path.suffix == ".py"), _RESERVED_MODULES)
    return declared and len(modules) <= 1


def _filter_reserved(names: Iterable[str], reserved: list[str]) -> list[str]:
    return [name for name in names if name.isidentifier() and not any(fnmatchcase(name, glob) for glob in reserved)]

"""Reads conda's environment files and package lists, and translates their packages into PyPI's."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from dlc_matrix.catalog.frameworks import CPU
from dlc_matrix.catalog.tables import read_table
from dlc_matrix.projects import requirement_files
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import get_relative_name, read_text
from dlc_matrix.projects.model import ProjectError, Source
from dlc_matrix.util.text import join_names

_PATTERNS = ("*env*.y*ml", "conda*.y*ml", "requirements*.y*ml", "conda/*.y*ml", "envs/*.y*ml", "environments/*.y*ml")
_SPEC = re.compile(r"(?:\S+::)?(?P<name>\w[\w.+-]*)\s*(?P<rest>[^\[\]]*)(?:\[(?P<options>.*)\])?")
_CUDA_PACKAGES = ("pytorch-cuda", "cudatoolkit", "cuda-version", "cuda-toolkit", "cuda")
_SET_BY_THE_MATRIX = ("python", "pip", "cpuonly", "pytorch-cuda", "cudatoolkit", "cuda-version")
# The output of `conda list --export` has lines such as numpy=1.26.4=py311h64a7726_0.
_EXPORTED_LINE = re.compile(r"^[\w.-]+=[^=\s]+=\w+\s*$", re.M)
_PYTHON_BUILD = re.compile(r"py(\d|h|_|pi)|\*")


def find(root: Path) -> Iterator[Source]:
    paths = {path for pattern in _PATTERNS for path in root.glob(pattern) if path.is_file()}
    for path in sorted(paths, key=lambda path: (len(path.parts), path.stem != "environment", path)):
        if re.search(r"^dependencies\s*:", read_text(root, path), re.M):
            words = re.findall(r"[a-z0-9]+", path.stem.lower())
            name = "-".join(word for word in words if word not in ("environment", "env", "conda", "requirements"))
            yield Source(get_relative_name(root, path), name)


def read(collector: Collector, path: Path, selector: str) -> bool:
    if selector or path.suffix == ".toml":
        return False
    text, origin = read_text(collector.root, path), collector.get_name(path)
    if path.suffix in (".yml", ".yaml"):
        _read_environment(collector, _load(text, origin), path)
    elif _EXPORTED_LINE.search(text):
        add_specs(collector, (line for _, line in requirement_files.split_logical_lines(text)), origin)
    else:
        return False
    return True


def _load(text: str, origin: str) -> dict[str, Any]:
    import yaml  # It is slow to import, and only conda projects need it.

    try:
        # This loader keeps every value as a string, so 3.10 does not become 3.1.
        document = yaml.load(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ProjectError(f"{origin}{line} is not valid YAML: {error.problem}; correct the file") from None
    except yaml.YAMLError as error:
        raise ValueError(error) from None
    if not isinstance(document, dict) or not isinstance(document.get("dependencies"), list):
        raise ProjectError(f"{origin} has no list of dependencies; name a conda environment file")
    return document


def _read_environment(collector: Collector, document: dict[str, Any], path: Path) -> None:
    origin, start = collector.get_name(path), len(collector.dependencies)
    specs = [item for item in document["dependencies"] if isinstance(item, str) and item]
    for item in (item for item in document["dependencies"] if not isinstance(item, str)):
        for key, value in item.items():
            if key == "pip" and not (value and isinstance(value, str)):
                for _, line in requirement_files.split_logical_lines("\n".join(value)):
                    requirement_files.read_line(collector, line, origin, path)
            elif key in ("sel(linux)", "sel(unix)"):
                specs.append(value)
            elif not key.startswith("sel("):
                raise ValueError(f'"{key}:" in dependencies must be "pip:" with a list below it')
    # pip runs after conda, and replaces what conda installed.
    requirements = (
        dependency.requirement for dependency in collector.dependencies[start:] if not dependency.constraint
    )
    add_specs(
        collector,
        specs,
        origin,
        replaced={
            requirement.name
            for requirement in requirements
            if (requirement.specifier or requirement.url) and not requirement.marker
        },
    )
    for name, value in (document.get("variables") or {}).items():
        collector.add_variable(name, value, origin)


def add_specs(collector: Collector, specs: Iterable[str], origin: str, replaced: Iterable[str] = ()) -> None:
    """Add conda's match specifications, such as "conda-forge::numpy>=1.26"."""
    skipped, cudas, seen = [], {}, set(replaced)
    for spec in specs:
        name, version, build = _parse_spec(spec, origin)
        series = re.match(r"[=>~ ]*(\d+\.\d+)", version)
        if name == "python":
            # The cell has the newest patch release of the series.
            collector.python = f"=={series[1]}.*" if series and version[0] not in ">~" else _to_specifier(version) or ""
        elif name in _CUDA_PACKAGES and series:
            cudas[name] = series[1]
        elif name in ("cpuonly", "pytorch-cpu") or (name == "pytorch" and "cpu" in build):
            cudas["pytorch"] = CPU
        elif name == "pytorch" and (built := re.search(r"cuda(\d\d?)\.?(\d)(?!\d)", build)):
            cudas["pytorch"] = f"{built[1]}.{built[2]}"
        if name in _SET_BY_THE_MATRIX:
            continue
        package = _to_pypi_name(name, build)
        if not package:
            skipped.append(name)
        elif package not in seen:
            specifier = _to_specifier(version)
            if specifier is None:
                collector.warn(origin, f'the version in "{spec}" has no equivalent on PyPI, so any version is allowed')
            collector.add(package + (specifier or ""), origin)
    collector.cuda = collector.cuda or next(
        (cudas[name] for name in ("pytorch", *_CUDA_PACKAGES) if name in cudas), None
    )
    if skipped:
        collector.warn(
            origin,
            f"the cells do not get conda's {join_names(dict.fromkeys(skipped))}; "
            "if the tests need one of these, add its system package to apt",
        )


def _parse_spec(spec: str, origin: str) -> tuple[str, str, str]:
    """Return the name, version and build."""
    match = _SPEC.fullmatch(spec.strip())
    if not match or "://" in match["rest"]:
        raise ProjectError(
            f'{origin}: "{spec}" is not a conda package such as "numpy=1.26"; move it to the pip section'
        )
    options: dict[str, str] = dict(re.findall(r"""(\w+)\s*=\s*["']([^"']*)""", match["options"] or ""))
    rest = re.sub(r"(?<=[<>=,|])\s+|\s+(?=[,|])", "", match["rest"].strip())
    version, *build = re.split(r"\s+|(?<=[\w*])=", rest, maxsplit=1)
    return match["name"].lower(), options.get("version") or version, options.get("build", "".join(build))


def _to_pypi_name(name: str, build: str) -> str | None:
    """Return None for a package that is not a Python package, or that only conda has."""
    if not build.startswith("pypi"):
        table = read_table("conda_names")
        row = next((row for row in table if row["conda"] == name), None)
        if row := row or next((row for row in table if fnmatchcase(name, row["conda"])), None):
            return row["pypi"] or None
        # The build of a Python package names its Python, as in py311h64a7726_0 or pyhd8ed1ab_0.
        if build and not _PYTHON_BUILD.search(build):
            return None
    return canonicalize_name(name)


def _to_specifier(version: str) -> str | None:
    clauses = []
    for clause in filter(None, version.split(",")):
        match = re.fullmatch(r"([<>=!~]*)(.*?)(\.?\*)?", clause)
        operator, number, star = match.groups() if match else ("", clause, "")
        if not number:
            continue
        if operator in ("", "="):  # To conda, numpy=1.26 means any 1.26.x.
            clauses.append(f"=={number}.*" if re.fullmatch(r"[\d.]+", number) else f"=={number}")
        else:
            clauses.append(f"{operator}{number}.*" if star and operator in ("==", "!=") else operator + number)
    try:
        return str(SpecifierSet(",".join(clauses)))
    except InvalidSpecifier:
        return None

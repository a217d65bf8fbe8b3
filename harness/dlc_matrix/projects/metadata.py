"""Reads a package's own metadata: from pyproject.toml where that is static, and otherwise from its build backend."""

import hashlib
import os
import re
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from email.parser import HeaderParser
from pathlib import Path

from packaging.utils import canonicalize_name

from dlc_matrix.errors import HostError
from dlc_matrix.host.network import UNREACHABLE, Network, mask_logins
from dlc_matrix.host.snapshot import SnapshotContents, list_snapshot_paths, select_contents, write_snapshot
from dlc_matrix.projects import poetry_tables
from dlc_matrix.projects.files import (
    BUILD_FILES,
    Table,
    get_strings,
    get_table,
    has_build_files,
    read_optional_toml,
    report_malformed,
)
from dlc_matrix.projects.model import BuildSystem, Metadata, ProjectError
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.encoding import decode_text
from dlc_matrix.util.files import cache_directory, write_atomically
from dlc_matrix.util.processes import run_process
from dlc_matrix.util.text import digest

# A larger file is probably data, so its size and modification time are hashed instead of its content.
_MAX_HASHED_SIZE = 2**20
_VERSION_FROM_GIT = re.compile(
    r"setuptools[-_]scm|use_scm_version|hatch[-_]vcs|vcs[-_]versioning|versioneer|versioningit|dunamai|flit[-_]scm"
    r"|(dynamic|git)[-_]versioning|source *= *.scm|\bpbr\b|[\"']git[\"' ]"
)
_EXTRA = re.compile(r"""extra\s*==\s*["']([^"']+)["']""")
_BUILD_METADATA_SCRIPT = """
import sys, build, build.env
with build.env.DefaultIsolatedEnv(installer="uv") as env:
    builder = build.ProjectBuilder.from_isolated_env(env, sys.argv[1])
    env.install(builder.build_system_requires)
    env.install(builder.get_requires_for_build("wheel"))
    builder.metadata_path(sys.argv[2])
"""


def takes_version_from_git(project: Path) -> bool:
    paths = [project / name for name in BUILD_FILES]
    return any(path.is_file() and _VERSION_FROM_GIT.search(decode_text(path.read_bytes())) for path in paths)


def is_package(document: Table) -> bool:
    switches = (("uv", "package"), ("poetry", "package-mode"), ("pdm", "distribution"))
    return all(get_table(document, "tool", tool).get(key, True) for tool, key in switches)


def get_backend(directory: Path, document: Table) -> str:
    """Poetry builds its own projects even if they name no backend."""
    only_poetry = get_table(document, "tool", "poetry") and "project" not in document
    default = "poetry" if only_poetry and not (directory / "setup.py").is_file() else "setuptools"
    return str(get_table(document, "build-system").get("build-backend", default))


def read_build_system(root: Path, directory: str) -> BuildSystem:
    if not has_build_files(root / directory):
        raise ProjectError(
            f'project names "{directory}", which has no pyproject.toml or setup.py; check it, or remove it'
        )
    with report_malformed(_get_origin(directory)):
        document = _read_pyproject(root, directory)
        system = get_table(document, "build-system")
        requires = tuple(get_strings(system, "requires")) if "requires" in system else None
        return BuildSystem(requires, takes_version_from_git(root / directory), is_package(document))


def _get_origin(directory: str) -> str:
    return Path(directory, "pyproject.toml").as_posix()


def _read_pyproject(root: Path, directory: str) -> Table:
    return read_optional_toml(root, root / directory / "pyproject.toml")


def load_metadata(root: Path, path: str, network: Callable[[], Network], cancellation: Cancellation) -> Metadata:
    """Read the metadata of a project's directory or of a wheel."""
    if path.endswith(".whl"):
        return _read_wheel(root, path)
    return read_static_metadata(root, path) or load_standard_metadata(root, path, network, cancellation)


def read_static_metadata(root: Path, directory: str) -> Metadata | None:
    """Return None if only the build backend knows the dependencies."""
    with report_malformed(_get_origin(directory)):
        return _read_poetry(root, directory) or _read_project_table(root, directory)


def load_standard_metadata(
    root: Path, directory: str, network: Callable[[], Network], cancellation: Cancellation
) -> Metadata:
    """Read the metadata as pip would, ignoring the tables of specific tools."""
    build = read_build_system(root, directory)
    with report_malformed(_get_origin(directory)):
        static = _read_project_table(root, directory)
    return static or _parse_metadata(_build_metadata(root, directory, network, cancellation), build)


def _read_project_table(root: Path, directory: str) -> Metadata | None:
    table = get_table(_read_pyproject(root, directory), "project")
    if "name" not in table or {"dependencies", "optional-dependencies"} & set(table.get("dynamic", ())):
        return None
    requires = {"": get_strings(table, "dependencies"), **_optional_dependencies(table)}
    name, python = canonicalize_name(table["name"]), table.get("requires-python", "")
    return Metadata(name, python, requires, read_build_system(root, directory), _get_origin(directory))


def _optional_dependencies(project: Table) -> dict[str, list[str]]:
    extras = get_table(project, "optional-dependencies")
    return {canonicalize_name(name): get_strings(extras, name) for name in extras}


def _read_poetry(root: Path, directory: str) -> Metadata | None:
    document = _read_pyproject(root, directory)
    project, poetry = get_table(document, "project"), get_table(document, "tool", "poetry")
    backend = get_backend(root / directory, document)
    if not poetry or "dependencies" in project or ("poetry" not in backend and poetry.get("package-mode", True)):
        return None
    warnings: list[str] = []
    requires = poetry_tables.group_requirements_by_extra(poetry, warnings) | _optional_dependencies(project)
    python = get_table(poetry, "dependencies").get("python", "*")
    python = project.get("requires-python") or poetry_tables.to_specifier(python, [], "python")
    name = canonicalize_name(project.get("name") or poetry.get("name", ""))
    return Metadata(name, python, requires, read_build_system(root, directory), _get_origin(directory), tuple(warnings))


def _read_wheel(root: Path, path: str) -> Metadata:
    try:
        with zipfile.ZipFile(root / path) as wheel:
            [name] = [name for name in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
            return _parse_metadata(wheel.read(name).decode(errors="replace"), BuildSystem((), False))
    except (OSError, ValueError, zipfile.BadZipFile):
        raise ProjectError(f"{path} is not a valid wheel; if it is stored in Git LFS, run `git lfs pull`") from None


def _parse_metadata(text: str, build: BuildSystem) -> Metadata:
    fields = HeaderParser().parsestr(text)
    extras: list[str] = ["", *(canonicalize_name(extra) for extra in fields.get_all("Provides-Extra", []))]
    requires = {extra: list(_select_for_extra(fields.get_all("Requires-Dist", []), extra)) for extra in extras}
    name = canonicalize_name(fields.get("Name", ""))
    return Metadata(name, fields.get("Requires-Python", ""), requires, build, f"the project {name}")


def _select_for_extra(requirements: list[str], extra: str) -> Iterator[str]:
    """Yield the requirements that belong to the extra, with each `extra == ...` marker replaced by its result."""

    def resolve_marker(test: re.Match[str]) -> str:
        return f'python_version {">=" if canonicalize_name(test[1]) == extra else "<"} "0"'

    for text in requirements:
        if extra in ([str(canonicalize_name(name)) for name in _EXTRA.findall(text)] or [""]):
            yield re.sub(r'\s*(;| and) *python_version >= "0"$', "", _EXTRA.sub(resolve_marker, text))


def _hash_sources(root: Path, contents: SnapshotContents) -> str:
    """Hash every file that the backend gets, since it may read any of them."""
    total = hashlib.sha256()
    for name in list_snapshot_paths(root.resolve(), contents):
        path = root / name
        if path.is_file() and name not in ("matrix.toml", "matrix.lock"):
            status = path.stat()
            is_hashed = status.st_size <= _MAX_HASHED_SIZE and os.access(path, os.R_OK)
            content = hashlib.sha256(path.read_bytes()).hexdigest() if is_hashed else status.st_mtime_ns
            total.update(digest(name, status.st_size, content).encode())
    return total.hexdigest()


def _build_metadata(root: Path, directory: str, network: Callable[[], Network], cancellation: Cancellation) -> str:
    contents = select_contents(root, [])
    cached = cache_directory("metadata") / digest(directory, _hash_sources(root, contents))
    if cached.exists():
        return cached.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
        # Build in a copy, because backends write into the source directory.
        archive = Path(scratch, "code.tar")
        write_snapshot(root, SnapshotContents(contents.ignored, history=True), archive, directory="code")
        with tarfile.open(archive) as tar:
            tar.extractall(scratch, filter="tar")
        command = [
            sys.executable,
            "-P",
            "-c",
            _BUILD_METADATA_SCRIPT,
            str(Path(scratch, "code", directory)),
            f"{scratch}/out",
        ]
        environment = network().host_environment()
        finished = run_process(command, cancellation, env=environment, cwd=Path(scratch))
        if finished.code and UNREACHABLE.search(finished.output):
            # Any edit to the code invalidates the cache, but a locked matrix must run offline. uv has cached the
            # backend.
            offline = run_process(command, cancellation, env={**environment, "UV_OFFLINE": "1"}, cwd=Path(scratch))
            finished = finished if offline.code else offline
        built = next(Path(scratch).glob("out/*.dist-info/METADATA"), None)
        if built and not finished.code:
            write_atomically(cached, built.read_bytes())
            return cached.read_text(encoding="utf-8")
    output = mask_logins(finished.output)
    if UNREACHABLE.search(output):
        raise HostError(
            ReasonCode.NO_INDEX, f"could not fetch the project's build backend; check the network\n{output}"
        )
    errors = re.findall(r"^\w*Error: .*", output, re.M)
    raise ProjectError(
        f"the project's build backend could not list its dependencies ({errors[0] if errors else 'it failed'}); "
        'list them in requirements, and instead of project set install = "pip install --no-build-isolation -e ."'
    )

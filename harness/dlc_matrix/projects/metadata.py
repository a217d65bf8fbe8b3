"""What a project says of itself: from pyproject.toml where that is static, and else from its build backend."""

import re
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from email.parser import HeaderParser
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from dlc_matrix.errors import HostProblem
from dlc_matrix.host.network import UNREACHABLE, Network, without_logins
from dlc_matrix.host.snapshot import Contents, contents_of, write_snapshot
from dlc_matrix.projects.model import BuildSystem, Metadata, Undeclared
from dlc_matrix.projects.requirement_files import read_toml
from dlc_matrix.support.cancellation import Cancellation
from dlc_matrix.support.files import cache_folder, write_atomically
from dlc_matrix.support.processes import run_process
from dlc_matrix.support.text import digest

BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_VERSION_FROM_GIT = re.compile(
    r"setuptools[-_]scm|use_scm_version|hatch[-_]vcs|vcs[-_]versioning|versioneer|versioningit|dunamai|flit[-_]scm"
    r"|(dynamic|git)[-_]versioning|source *= *.scm|\bpbr\b|[\"']git[\"' ]"
)
_EXTRA = re.compile(r"""extra\s*==\s*["']([^"']+)["']""")
_ASK_BACKEND = """
import sys, build, build.env
with build.env.DefaultIsolatedEnv(installer="uv") as env:
    builder = build.ProjectBuilder.from_isolated_env(env, sys.argv[1])
    env.install(builder.build_system_requires)
    env.install(builder.get_requires_for_build("wheel"))
    builder.metadata_path(sys.argv[2])
"""


def takes_version_from_git(project: Path) -> bool:
    paths = [project / name for name in BUILD_FILES]
    return any(path.is_file() and _VERSION_FROM_GIT.search(path.read_text(errors="replace")) for path in paths)


def build_system_of(root: Path, folder: str) -> BuildSystem:
    if not any((root / folder / name).is_file() for name in BUILD_FILES):
        raise Undeclared(f'project names "{folder}", which has no pyproject.toml or setup.py; check it, or remove it')
    requires = _pyproject(root, folder).get("build-system", {}).get("requires")
    return BuildSystem(None if requires is None else tuple(requires), takes_version_from_git(root / folder))


def _pyproject(root: Path, folder: str) -> dict[str, Any]:
    path = root / folder / "pyproject.toml"
    return read_toml(root, path) if path.is_file() else {}


def metadata_of(root: Path, folder: str, network: Callable[[], Network], cancellation: Cancellation) -> Metadata:
    build = build_system_of(root, folder)
    table = _pyproject(root, folder).get("project", {})
    if "name" in table and not {"dependencies", "optional-dependencies"} & set(table.get("dynamic", ())):
        extras = {str(canonicalize_name(name)): texts for name, texts in table.get("optional-dependencies", {}).items()}
        requires = {"": table.get("dependencies", []), **extras}
        name, origin = canonicalize_name(table["name"]), Path(folder, "pyproject.toml").as_posix()
        return Metadata(name, table.get("requires-python", ""), requires, build, origin)
    fields = HeaderParser().parsestr(_built_metadata(root, folder, network, cancellation))
    extras_named: list[str] = ["", *(canonicalize_name(extra) for extra in fields.get_all("Provides-Extra", []))]
    requires = {extra: list(_of_extra(fields.get_all("Requires-Dist", []), extra)) for extra in extras_named}
    name = canonicalize_name(fields.get("Name", ""))
    return Metadata(name, fields.get("Requires-Python", ""), requires, build, f"the project {name}")


def _of_extra(requirements: list[str], extra: str) -> Iterator[str]:
    """Those that belong to the extra, with its part of their markers settled."""

    def settled(test: re.Match[str]) -> str:
        return f'python_version {">=" if canonicalize_name(test[1]) == extra else "<"} "0"'

    for text in requirements:
        if extra in ([str(canonicalize_name(name)) for name in _EXTRA.findall(text)] or [""]):
            yield re.sub(r'\s*(;| and) *python_version >= "0"$', "", _EXTRA.sub(settled, text))


def _built_metadata(root: Path, folder: str, network: Callable[[], Network], cancellation: Cancellation) -> str:
    """Kept until a file changes that a backend is likely to read."""
    project = root / folder
    patterns = ("*.py", "*.toml", "*.cfg", "*.txt", "*.in", "req*/**/*.txt", "req*/**/*.in", "*/dependency_*.py")
    read = {str(path): path.read_bytes().hex() for glob in patterns for path in project.glob(glob) if path.is_file()}
    cached = cache_folder("metadata") / digest(read)
    if cached.exists():
        return cached.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
        # On a copy: backends write into the source.
        archive, contents = Path(scratch, "code.tar"), contents_of(root, [])
        write_snapshot(root, Contents(contents.ignored, history=True), archive, folder="code")
        with tarfile.open(archive) as tar:
            tar.extractall(scratch, filter="tar")
        command = [sys.executable, "-P", "-c", _ASK_BACKEND, str(Path(scratch, "code", folder)), f"{scratch}/out"]
        finished = run_process(command, cancellation, env=network().host_environment(), cwd=Path(scratch))
        built = next(Path(scratch).glob("out/*.dist-info/METADATA"), None)
        if built and not finished.code:
            write_atomically(cached, built.read_bytes())
            return cached.read_text(encoding="utf-8")
    said = without_logins(finished.output)
    if UNREACHABLE.search(said):
        raise HostProblem("no-index", f"could not fetch the project's build backend; check the network\n{said}")
    errors = re.findall(r"^\w*Error: .*", said, re.M)
    raise Undeclared(
        f"the project's build backend would not say what it needs ({errors[0] if errors else 'it failed'}); name its "
        'dependencies in requirements, and in place of project set install = "pip install --no-build-isolation -e ."'
    )

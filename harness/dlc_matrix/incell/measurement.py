"""Sets up `coverage = true` in a cell, and leaves the result among the artifacts, with the repository's paths.

The result is JSON because the cell and the host may have different releases of coverage.py.
"""

import contextlib
import glob
import hashlib
import json
import os
from typing import Any, Dict, Iterator, List, Optional, Set

from . import plugins
from .measure import SETTINGS_VARIABLE, import_coverage
from .protocol import JobSpec, scratch_path

FORMAT = 1
FILE_PATTERN = "dlc-matrix-coverage-{}.json"


def get_data_file(job: JobSpec) -> str:
    return scratch_path(job, "coverage-data")


@contextlib.contextmanager
def measuring(job: JobSpec, workdir: str) -> Iterator[None]:
    """Measure every Python process that starts inside the block."""
    if not job.coverage:
        yield
        return
    workspace = os.path.realpath(job.workspace)
    packages = _find_packages(workspace)
    # An `install` command may have copied the project into site-packages.
    patterns = [name if name.endswith(".py") else name + "/*" for name in sorted(packages)]
    installed = ["*/{}-packages/{}".format(kind, pattern) for kind in ("site", "dist") for pattern in patterns]
    settings = dict(_read_project_settings(workspace), data_file=get_data_file(job))
    settings["include"] = [os.path.join(workspace, "*"), *installed]
    start = "import os; os.environ.get({!r}) and __import__({!r}).measure.start()\n"
    # .pth files are read in alphabetical order, and this one needs the paths that the others add.
    plugins.add_to_site_packages(job, "zzz_coverage", start.format(SETTINGS_VARIABLE, plugins.PACKAGE + ".measure"))
    os.environ[SETTINGS_VARIABLE] = json.dumps(settings)
    try:
        yield
    finally:
        del os.environ[SETTINGS_VARIABLE]
        _export(job, workspace, workdir, packages)


def _read_project_settings(workspace: str) -> Dict[str, Any]:
    """Return the project's settings that affect what is recorded. The host applies the others."""
    coverage, directory = import_coverage(), os.getcwd()
    os.chdir(workspace)
    try:
        project = coverage.Coverage()
    except coverage.CoverageException as error:
        print("dlc-matrix: measuring without the project's coverage.py settings: {}".format(error), flush=True)
        return {}
    finally:
        os.chdir(directory)
    libraries = [name for name in project.get_option("run:concurrency") or () if name != "multiprocessing"]
    return {"branch": project.get_option("run:branch"), "concurrency": libraries or None}


def _find_packages(workspace: str) -> Dict[str, List[str]]:
    """Return the directories that contain each top-level package or module of the code, by its file name."""
    found: Dict[str, List[str]] = {}
    for directory, subdirectories, files in os.walk(workspace):
        subdirectories[:] = sorted(name for name in subdirectories if name[0] != "." and name != "build")
        names = [name for name in subdirectories if os.path.isfile(os.path.join(directory, name, "__init__.py"))]
        subdirectories[:] = [name for name in subdirectories if name not in names]
        if directory in (workspace, os.path.join(workspace, "src")):
            names += [*subdirectories, *(name for name in files if name.endswith(".py"))]
        for name in names:
            if name.rpartition(".py")[0].isidentifier() or name.isidentifier():
                found.setdefault(name, []).append(directory)
    return found


def _export(job: JobSpec, workspace: str, workdir: str, packages: Dict[str, List[str]]) -> None:
    coverage = import_coverage()
    lines: Dict[str, Set[int]] = {}
    arcs: Dict[str, Set[Any]] = {}
    branch = True
    for name in glob.glob(glob.escape(get_data_file(job)) + ".*"):
        data = coverage.CoverageData(name)
        with contextlib.suppress(coverage.CoverageException):  # a process was killed while it wrote the file
            data.read()
            for path in data.measured_files():
                branch = branch and data.has_arcs()
                lines.setdefault(path, set()).update(data.lines(path) or ())
                arcs.setdefault(path, set()).update(data.arcs(path) or ())
    files = []
    for path in sorted(lines):
        source = _find_source(os.path.realpath(os.path.join(workdir, path)), workspace, packages)
        if source:
            names = {"path": os.path.relpath(source, workspace), "sha256": _hash_file(source)}
            files.append(dict(names, lines=sorted(lines[path]), arcs=sorted(arcs[path])))
    with open(os.path.join(job.results, "artifacts", FILE_PATTERN.format(job.part)), "w", encoding="ascii") as file:
        json.dump({"format": FORMAT, "branch": branch, "files": files}, file, separators=(",", ":"))


def _find_source(path: str, workspace: str, packages: Dict[str, List[str]]) -> Optional[str]:
    """Return the file of the code that a measured file is, or is an installed copy of."""
    if not os.path.isfile(path):
        return None
    _, installed, inside = path.rpartition("-packages/")
    if path.startswith(workspace + os.sep):
        return path
    for directory in packages.get(inside.partition("/")[0], ()) if installed else ():
        source = os.path.join(directory, inside)
        if os.path.isfile(source) and _hash_file(source) == _hash_file(path):
            return source
    return None


def _hash_file(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()

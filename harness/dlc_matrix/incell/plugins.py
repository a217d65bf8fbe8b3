"""Makes this package importable by the cell's pytest, in a form that coverage.py does not measure."""

import contextlib
import glob
import os
import py_compile
import site
import sysconfig

from .protocol import (
    JOB_FILE,
    JOB_VARIABLE,
    JobSpec,
    scratch_path,
)

PACKAGE = __name__.rpartition(".")[0]
_SOURCE = os.path.dirname(os.path.abspath(__file__))


def compile_plugins(job: JobSpec) -> None:
    """coverage.py takes a file name in angle brackets for generated code, whatever the project's settings are."""
    for path in glob.glob(os.path.join(glob.escape(_SOURCE), "*.py")):
        name = os.path.basename(path)
        compiled = os.path.join(_compiled_folder(job), PACKAGE, name + "c")
        py_compile.compile(path, compiled, "<{}/{}>".format(PACKAGE, name), doraise=True)
    link = os.path.join(_compiled_folder(job), JOB_FILE)
    if not os.path.lexists(link):
        os.symlink(os.path.abspath(os.environ[JOB_VARIABLE]), link)


def compiled_path(job: JobSpec) -> str:
    """The PYTHONPATH for the cell's own Python."""
    return _before_python_path(_compiled_folder(job))


def source_path() -> str:
    """The PYTHONPATH for a shell command, which may start a Python of another version."""
    return _before_python_path(os.path.dirname(_SOURCE))


def add_to_site_packages(job: JobSpec) -> None:
    """Let the cell's Python find the plugins even if a command sets PYTHONPATH."""
    if not job.disposable_python:
        return
    line = "import sys; sys.path.insert(0, {})\n".format(ascii(_compiled_folder(job)))
    # A pod that does not run as root cannot write to the first.
    for folder in (sysconfig.get_path("purelib"), site.getusersitepackages()):
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
            with open(os.path.join(folder, PACKAGE + ".pth"), "w", encoding="ascii") as file:
                file.write(line)
            return


def _compiled_folder(job: JobSpec) -> str:
    return scratch_path(job, "plugins")


def _before_python_path(folder: str) -> str:
    return os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))

"""Makes this package importable by the cell's pytest, in a form that coverage.py does not measure."""

import contextlib
import glob
import os
import py_compile
import site
import sysconfig

from .protocol import JOB_FILE, JOB_VARIABLE, JobSpec, scratch_path

PACKAGE = __name__.rpartition(".")[0]
_SOURCE = os.path.dirname(os.path.abspath(__file__))


def compile_plugins(job: JobSpec) -> None:
    """Compile the plugins with file names in angle brackets, which coverage.py always ignores as generated code."""
    for path in glob.glob(os.path.join(glob.escape(_SOURCE), "*.py")):
        name = os.path.basename(path)
        compiled = os.path.join(_get_compiled_directory(job), PACKAGE, name + "c")
        py_compile.compile(path, compiled, "<{}/{}>".format(PACKAGE, name), doraise=True)
    link = os.path.join(_get_compiled_directory(job), JOB_FILE)
    if not os.path.lexists(link):
        os.symlink(os.path.abspath(os.environ[JOB_VARIABLE]), link)


def compiled_path(job: JobSpec) -> str:
    """Return the PYTHONPATH for the cell's own Python."""
    return _prepend_to_python_path(_get_compiled_directory(job))


def source_path() -> str:
    """Return the PYTHONPATH for a shell command, which may start a different version of Python."""
    return _prepend_to_python_path(os.path.dirname(_SOURCE))


def add_to_site_packages(job: JobSpec, name: str = PACKAGE, more: str = "") -> None:
    """Let the cell's Python find the plugins even if a command sets PYTHONPATH. `more` is added to the .pth file."""
    if not job.disposable_python:
        return
    line = "import sys; sys.path.insert(0, {})\n".format(ascii(_get_compiled_directory(job)))
    # A pod that does not run as root can write only to the user's site-packages.
    for directory in (sysconfig.get_path("purelib"), site.getusersitepackages()):
        with contextlib.suppress(OSError):
            os.makedirs(directory, exist_ok=True)
            with open(os.path.join(directory, name + ".pth"), "w", encoding="ascii") as file:
                file.write(line + more)
            return


def _get_compiled_directory(job: JobSpec) -> str:
    return scratch_path(job, "plugins")


def _prepend_to_python_path(directory: str) -> str:
    return os.pathsep.join(filter(None, [directory, os.environ.get("PYTHONPATH")]))

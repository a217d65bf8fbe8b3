"""Finds the versions that are installed and imported in the cell, and compares them with the lock."""

import contextlib
import os
import platform
import site
import sys
import warnings
from typing import Any, Dict, Iterable, List, Optional, Tuple

from packaging.specifiers import SpecifierSet

from . import facts
from .protocol import (
    EventWriter,
    Installed,
    JobSpec,
    Problem,
    ProblemCode,
)

if sys.version_info >= (3, 8):
    from importlib import metadata
else:
    import importlib_metadata as metadata

_MODULES = {"paddlepaddle": "paddle"}


def get_version(name: str) -> Optional[str]:
    distribution = _find_distribution(name)
    return str(distribution.version) if distribution else None


def _find_distribution(name: str) -> Any:
    for known_as in [name, *(alias for alias, usual in facts.ALIASES.items() if usual == name)]:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.distribution(known_as)
    return None


def collect_installed() -> Dict[str, str]:
    _add_user_site()
    found = facts.with_aliases(facts.find_packages())
    found["python"] = platform.python_version()
    if "torch" in found:
        found["cuda"] = facts.read_torch_cuda() or "unknown"
    return found


def _add_user_site() -> None:
    """Add the user's site-packages if `pip install --user` created it after Python started, as a new process would."""
    directory = site.getusersitepackages()
    if site.ENABLE_USER_SITE and directory not in sys.path and os.path.isdir(directory):
        indexes = [index for index, path in enumerate(sys.path) if path in site.getsitepackages()]
        sys.path.insert(min(indexes, default=len(sys.path)), directory)


def recheck_versions(job: JobSpec, events: EventWriter, after: str) -> bool:
    """Check the versions after a step that may have installed packages. Report a mismatch and return False."""
    found = collect_installed()
    events.add(Installed(versions=found))
    mismatches = "; ".join(find_mismatches(job, found))
    if mismatches:
        message = "after {}, {}; set versions in the matrix, or install into another environment".format(
            after, mismatches
        )
        print("\ndlc-matrix: " + message, flush=True)
        events.add(Problem(code=ProblemCode.WRONG_VERSION, message=message))
    return not mismatches


def find_mismatches(job: JobSpec, found: Dict[str, str]) -> List[str]:
    mismatches = []
    for name, wanted in job.expected_versions.items():
        got = found.get(name)
        if wanted is None or got is None or name == "cuda":
            same = got == wanted
        else:
            same = SpecifierSet("==" + wanted).contains(got, prereleases=True)
        if not same:
            mismatches.append("{} should be {} but is {}".format(name, wanted or "absent", got or "absent"))
    return mismatches


def collect_imported(names: Iterable[str]) -> Tuple[Dict[str, str], List[str]]:
    """Return the versions of the named packages that this process imported, and a message for each shadowed one."""
    versions, shadowed = {}, []
    for name in names:
        module_name = _MODULES.get(name, name.replace("-", "_"))
        module: Any = sys.modules.get(module_name)
        path = getattr(module, "__file__", None)
        if not path or get_version(name) is None:
            continue
        expected_path = os.path.realpath(str(_find_distribution(name).locate_file(module_name)))
        if not (os.path.isdir(expected_path) or os.path.isfile(expected_path + ".py")):
            continue  # the package's module has a different name, so this module is unrelated
        if not os.path.realpath(path).startswith((expected_path + os.sep, expected_path + ".")):
            shadowed.append("{} was imported from {}, not from the installed {}".format(name, path, get_version(name)))
        # Flask, Werkzeug and Click warn when it is read, and the project may turn warnings into errors.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            version = getattr(module, "__version__", None)
        versions[name] = str(version if isinstance(version, str) else get_version(name))
    return versions, shadowed

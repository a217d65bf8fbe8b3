"""What is really installed, and what was really imported."""

import contextlib
import os
import platform
import site
import sys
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


def version_of(name: str) -> Optional[str]:
    distribution = _distribution(name)
    return str(distribution.version) if distribution else None


def _distribution(name: str) -> Any:
    for known_as in [name, *(alias for alias, usual in facts.ALIASES.items() if usual == name)]:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.distribution(known_as)
    return None


def installed() -> Dict[str, str]:
    _notice_user_site()
    found = facts.with_aliases(facts.packages())
    found["python"] = platform.python_version()
    if "torch" in found:
        found["cuda"] = facts.torch_cuda() or "unknown"
    return found


def _notice_user_site() -> None:
    """`pip install --user` may have made this folder since Python started. A new process would search it first."""
    folder = site.getusersitepackages()
    if site.ENABLE_USER_SITE and folder not in sys.path and os.path.isdir(folder):
        places = [place for place, path in enumerate(sys.path) if path in site.getsitepackages()]
        sys.path.insert(min(places, default=len(sys.path)), folder)


def still_as_locked(job: JobSpec, events: EventWriter, after: str) -> bool:
    """Checks again after something that may have installed packages, and reports what it finds."""
    found = installed()
    events.add(Installed(versions=found))
    wrong = "; ".join(mismatches(job, found))
    if wrong:
        message = "after {}, {}; set versions in the matrix, or install into another environment".format(after, wrong)
        print("\ndlc-matrix: " + message, flush=True)
        events.add(Problem(code=ProblemCode.WRONG_VERSION, message=message))
    return not wrong


def mismatches(job: JobSpec, found: Dict[str, str]) -> List[str]:
    wrong = []
    for name, wanted in job.expected_versions.items():
        got = found.get(name)
        if wanted is None or got is None or name == "cuda":
            same = got == wanted
        else:
            same = SpecifierSet("==" + wanted).contains(got, prereleases=True)
        if not same:
            wrong.append("{} should be {} but is {}".format(name, wanted or "absent", got or "absent"))
    return wrong


def imported(names: Iterable[str]) -> Tuple[Dict[str, str], List[str]]:
    """The versions of those packages that this process has imported, and any that another file stood in for."""
    versions, shadowed = {}, []
    for name in names:
        module_name = _MODULES.get(name, name.replace("-", "_"))
        module: Any = sys.modules.get(module_name)
        path = getattr(module, "__file__", None)
        if not path or version_of(name) is None:
            continue
        home = os.path.realpath(str(_distribution(name).locate_file(module_name)))
        if not (os.path.isdir(home) or os.path.isfile(home + ".py")):
            continue  # the package goes by another name, and this module is someone else's
        if not os.path.realpath(path).startswith((home + os.sep, home + ".")):
            shadowed.append("{} was imported from {}, not from the installed {}".format(name, path, version_of(name)))
        version = getattr(module, "__version__", None)
        versions[name] = str(version if isinstance(version, str) else version_of(name))
    return versions, shadowed

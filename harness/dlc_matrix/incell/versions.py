"""What is really installed, and what was really imported."""

import os
import platform
import re
import sys
from typing import Any, Dict, Iterable, List, Optional, Tuple

from packaging.specifiers import SpecifierSet

from .job import Job

if sys.version_info >= (3, 8):
    from importlib import metadata
else:
    import importlib_metadata as metadata

_MODULES = {"paddlepaddle": "paddle"}


def version_of(name: str) -> Optional[str]:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def installed() -> Dict[str, str]:
    found: Dict[str, str] = {}
    for distribution in metadata.distributions():
        fields = distribution.metadata
        if fields and "Name" in fields:
            # The first on the path is the one that an import finds.
            found.setdefault(re.sub(r"[-_.]+", "-", fields["Name"]).lower(), fields["Version"])
    found["python"] = platform.python_version()
    if "torch" in found:
        found["cuda"] = _torch_cuda()
    return found


def mismatches(job: Job, found: Dict[str, str]) -> List[str]:
    wrong = []
    for name, wanted in job["expected"].items():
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
        home = os.path.realpath(str(metadata.distribution(name).locate_file(module_name)))
        if not (os.path.isdir(home) or os.path.isfile(home + ".py")):
            continue  # the package goes by another name, and this module is someone else's
        if not os.path.realpath(path).startswith((home + os.sep, home + ".")):
            shadowed.append("{} was imported from {}, not from the installed {}".format(name, path, version_of(name)))
        version = getattr(module, "__version__", None)
        versions[name] = str(version if isinstance(version, str) else version_of(name))
    return versions, shadowed


def _torch_cuda() -> str:
    """Read without importing torch, which takes seconds."""
    try:
        with open(str(metadata.distribution("torch").locate_file("torch/version.py")), encoding="utf-8") as file:
            found = re.search(r"^cuda\b.*= *['\"](\d+\.\d+)", file.read(), re.M)
    except OSError:
        return "unknown"
    return found.group(1) if found else "cpu"

"""Tells a pytest process which version of a package is installed, and whether that is the one that it imported."""

import contextlib
import os
import sys
import warnings
from typing import Any, Dict, Iterable, List, Optional, Tuple

from . import facts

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

"""Prints what an image or interpreter has installed, as JSON.

It runs as a script in any image, so it imports only the standard library. The JSON keys are stored in registries, so
they must not change.
"""

import glob
import json
import os
import platform
import re
import subprocess
import sys
from typing import Any, Dict, List, Optional

# Distributions that provide the same module as another one, as in AWS's images.
ALIASES = {"tensorflow-gpu": "tensorflow", "tensorflow-cpu": "tensorflow", "paddlepaddle-gpu": "paddlepaddle"}


def find_packages() -> Dict[str, str]:
    """Return the version of each distribution that an import would find."""
    found: Dict[str, str] = {}
    for directory in sys.path:
        for pattern in ("*.dist-info/METADATA", "*.egg-info/PKG-INFO", "*.egg-info", "EGG-INFO/PKG-INFO"):
            for path in glob.glob(os.path.join(glob.escape(directory), pattern)):
                header = _read(path).partition("\n\n")[0]
                name, version = (_search(r"(?i)^{}:[ \t]*(.*\S)".format(key), header) for key in ("Name", "Version"))
                if name and version:
                    found.setdefault(re.sub(r"[-_.]+", "-", name).lower(), version)
    return found


def with_aliases(found: Dict[str, str]) -> Dict[str, str]:
    return {**{ALIASES[name]: version for name, version in found.items() if name in ALIASES}, **found}


def read_torch_cuda() -> Optional[str]:
    """Return torch's CUDA version without importing torch, which takes seconds."""
    text = _read_module("torch/version.py")
    return (_search(r"^cuda\b.*= *['\"](\d+\.\d+)", text) or "cpu") if text else None


def _read_tensorflow_cuda() -> Optional[str]:
    return _search(r"cuda_version\w*\W+(\d+\.\d+)", _read_module("tensorflow/python/platform/build_info.py"))


def _read_os() -> str:
    text = _read("/etc/os-release")
    return "".join(_search(r"^{}=\"?([^\"\n]+)".format(key), text) or "" for key in ("ID", "VERSION_ID")) or "unknown"


def _find_leftover_files() -> List[str]:
    """Return the files that AWS's image checks forbid a build to leave behind."""
    patterns = ("/tmp/*", "/tmp/.*", "/var/tmp/*", "/*.py", "/root/*.py", "/root/.*history", "/root/.viminfo")
    found = [path for pattern in (*patterns, "/root/.cache/*") for path in glob.glob(pattern)]
    return sorted(path for path in found if path != "/tmp/hsperfdata_root")


def _run_pip_check() -> Optional[List[str]]:
    try:
        subprocess.check_output([sys.executable, "-m", "pip", "check"], stderr=subprocess.STDOUT, timeout=300)
    except subprocess.CalledProcessError as error:
        lines: List[str] = error.output.decode(errors="replace").strip().splitlines()
        return None if "No module named pip" in lines[-1] else [line for line in lines if not line.startswith("WARN")]
    return []


def _read_nvcc_version() -> Optional[str]:
    try:
        return _search(r"release (\d+\.\d+)", subprocess.check_output(["nvcc", "--version"]).decode(errors="replace"))
    except (OSError, subprocess.CalledProcessError):
        return None


def _read_module(path: str) -> str:
    return next(filter(None, (_read(os.path.join(directory, path)) for directory in sys.path)), "")


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _search(pattern: str, text: str) -> Optional[str]:
    found = re.search(pattern, text, re.M)
    return found.group(1) if found else None


def _describe_image() -> Dict[str, Any]:
    return {
        "litter": _find_leftover_files(),  # first, before pip leaves any
        "os": _read_os(),
        "processor": platform.machine(),
        "python": platform.python_version(),
        "executable": sys.executable,
        "distributions": find_packages(),
        "packages": with_aliases(find_packages()),
        "framework_cuda": {"torch": read_torch_cuda(), "tensorflow": _read_tensorflow_cuda()},
        "nvcc": _read_nvcc_version(),
        "pip_complaints": _run_pip_check(),
        "folders": [directory for directory, _, _ in os.walk("/opt/ml")],
    }


def _describe_interpreter() -> Dict[str, Any]:
    return {
        "executable": sys.executable,
        "python": platform.python_version(),
        "packages": with_aliases(find_packages()),
        "torch_cuda": read_torch_cuda(),
        "sites": [directory for directory in sys.path if directory.endswith("-packages")],
    }


if __name__ == "__main__":
    print("\n" + json.dumps(_describe_interpreter() if sys.argv[1:] == ["installed"] else _describe_image()))

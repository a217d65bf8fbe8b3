"""What an image holds. Run as a script in any image, so it needs the standard library alone and imports no sibling."""

import email.parser
import glob
import json
import os
import platform
import re
import subprocess
import sys
from typing import Any, Dict, List, Optional

# The same import under another distribution's name, as in AWS's images.
ALIASES = {"tensorflow-gpu": "tensorflow", "tensorflow-cpu": "tensorflow", "paddlepaddle-gpu": "paddlepaddle"}


def packages() -> Dict[str, str]:
    """Each distribution that an import would find."""
    found: Dict[str, str] = {}
    for folder in sys.path:
        for pattern in ("*.dist-info/METADATA", "*.egg-info/PKG-INFO", "*.egg-info", "EGG-INFO/PKG-INFO"):
            for path in glob.glob(os.path.join(glob.escape(folder), pattern)):
                fields = email.parser.HeaderParser().parsestr(_read(path).partition("\n\n")[0])
                if fields["Name"] and fields["Version"]:
                    found.setdefault(re.sub(r"[-_.]+", "-", str(fields["Name"])).lower(), str(fields["Version"]))
    return found


def with_aliases(found: Dict[str, str]) -> Dict[str, str]:
    return {**{ALIASES[name]: version for name, version in found.items() if name in ALIASES}, **found}


def torch_cuda() -> Optional[str]:
    """Read without importing torch, which takes seconds."""
    text = _module_text("torch/version.py")
    return (_first(r"^cuda\b.*= *['\"](\d+\.\d+)", text) or "cpu") if text else None


def _tensorflow_cuda() -> Optional[str]:
    return _first(r"cuda_version\w*\W+(\d+\.\d+)", _module_text("tensorflow/python/platform/build_info.py"))


def _system() -> str:
    text = _read("/etc/os-release")
    return "".join(_first(r"^{}=\"?([^\"\n]+)".format(key), text) or "" for key in ("ID", "VERSION_ID")) or "unknown"


def _litter() -> List[str]:
    """What AWS's own checks forbid a build to leave behind."""
    patterns = ("/tmp/*", "/tmp/.*", "/var/tmp/*", "/*.py", "/root/*.py", "/root/.*history", "/root/.viminfo")
    found = [path for pattern in (*patterns, "/root/.cache/*") for path in glob.glob(pattern)]
    return sorted(path for path in found if path != "/tmp/hsperfdata_root")


def _pip_complaints() -> Optional[List[str]]:
    try:
        subprocess.check_output([sys.executable, "-m", "pip", "check"], stderr=subprocess.STDOUT, timeout=300)
    except subprocess.CalledProcessError as error:
        lines: List[str] = error.output.decode(errors="replace").strip().splitlines()
        return None if "No module named pip" in lines[-1] else [line for line in lines if not line.startswith("WARN")]
    return []


def _nvcc() -> Optional[str]:
    try:
        return _first(r"release (\d+\.\d+)", subprocess.check_output(["nvcc", "--version"]).decode(errors="replace"))
    except (OSError, subprocess.CalledProcessError):
        return None


def _module_text(path: str) -> str:
    return next(filter(None, (_read(os.path.join(folder, path)) for folder in sys.path)), "")


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _first(pattern: str, text: str) -> Optional[str]:
    found = re.search(pattern, text, re.M)
    return found.group(1) if found else None


def _everything() -> Dict[str, Any]:
    return {
        "litter": _litter(),  # first, before pip leaves any
        "os": _system(),
        "processor": platform.machine(),
        "python": platform.python_version(),
        "executable": sys.executable,
        "distributions": packages(),
        "packages": with_aliases(packages()),
        "framework_cuda": {"torch": torch_cuda(), "tensorflow": _tensorflow_cuda()},
        "nvcc": _nvcc(),
        "pip_complaints": _pip_complaints(),
        "folders": [folder for folder, _, _ in os.walk("/opt/ml")],
    }


def _installed() -> Dict[str, Any]:
    return {
        "executable": sys.executable,
        "python": platform.python_version(),
        "packages": with_aliases(packages()),
        "torch_cuda": torch_cuda(),
        "sites": [folder for folder in sys.path if folder.endswith("-packages")],
    }


if __name__ == "__main__":
    print("\n" + json.dumps(_installed() if sys.argv[1:] == ["installed"] else _everything()))

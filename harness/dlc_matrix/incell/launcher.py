"""The first process of a cell that Apptainer or Slurm starts. Usage: python -I launcher.py TOP [VISIBLE_DEVICES]

It takes the cell's variables from a file, so that they are on no command line, and then becomes the entry script. In a
batch job, it also finds out which GPUs the job was given. It runs as a script, so it cannot import its siblings.
"""

import json
import os
import re
import site
import socket
import subprocess
import sys
from typing import Any, Dict, List

SETTINGS_FILE = "launcher.json"
# Written when the cell starts. A failure without this file is not the cell's.
STARTED_FILE = "started.json"
_EXIT_NO_GPUS = 3
_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
# Where `apptainer --nv` puts the driver's libraries.
_DRIVER_LIBRARIES = "/.singularity.d/libs"
_SMI_FIELDS = "index,uuid,name,driver_version,compute_mode"


def _load(path: str) -> Any:
    with open(path, encoding="utf-8") as file:
        return json.load(file)


def _save(path: str, value: object) -> None:
    with open(path + ".new", "w", encoding="utf-8") as file:
        json.dump(value, file)
    os.rename(path + ".new", path)


def _set_up_home(home: str) -> None:
    """The image is read-only, so pip installs into the user's site-packages. Python ignores them unless they exist."""
    base = os.path.join(home, ".local")
    os.environ.update(HOME=home, PYTHONUSERBASE=base, PATH=_prepend(os.path.join(base, "bin"), "PATH"))
    os.environ.pop("PYTHONNOUSERSITE", None)
    site.USER_BASE = site.USER_SITE = None
    os.makedirs(site.getusersitepackages(), exist_ok=True)


def _reach_home_from_venv() -> None:
    """A virtual environment has no user's site-packages, so pip and Python must each be led there."""
    packages = site.getusersitepackages()
    with open(os.path.join(packages, "sitecustomize.py"), "w", encoding="ascii") as file:
        file.write("import site; site.addsitedir({})\n".format(ascii(packages)))
    os.environ.update(PIP_PREFIX=site.getuserbase(), PYTHONPATH=_prepend(packages, "PYTHONPATH"))


def _prepend(directory: str, variable: str) -> str:
    return os.pathsep.join(filter(None, [directory, os.environ.get(variable)]))


def _set_variables(settings: Dict[str, Any]) -> None:
    if settings["kept"] is not None:
        for name in set(os.environ) - set(settings["kept"]):
            del os.environ[name]
    if settings["home"]:
        _set_up_home(settings["home"])
    os.environ.update(settings["variables"])
    if settings["home"]:
        if sys.prefix != sys.base_prefix:
            _reach_home_from_venv()
        libraries = os.environ.get("LD_LIBRARY_PATH", "")
        if _DRIVER_LIBRARIES not in libraries.split(os.pathsep):
            os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [libraries, _DRIVER_LIBRARIES]))


def _run(argv: List[str]) -> Dict[str, Any]:
    try:
        done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        return {"returncode": 127, "stdout": "", "stderr": str(error)}
    output = {name: getattr(done, name).decode(errors="replace") for name in ("stdout", "stderr")}
    return dict(output, returncode=done.returncode)


def _find_gpus(count: int, visible: str) -> Dict[str, Any]:
    """Ask the driver which GPUs the scheduler's numbers select, as they mean something else on each node."""
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # the order that Slurm uses
    os.environ.pop(_VISIBLE_DEVICES, None)
    if visible:  # a job that has a whole node gets all of its GPUs
        os.environ[_VISIBLE_DEVICES] = ",".join(visible.split(",")[:count])
    driver = _run([sys.executable, "-I", os.path.join(os.path.dirname(__file__), "gpu_check.py"), "--list"])
    smi = _run(["nvidia-smi", "--query-gpu=" + _SMI_FIELDS + ",compute_cap", "--format=csv,noheader"])
    if smi["returncode"] == 2:  # drivers up to 470 have no compute_cap
        smi = _run(["nvidia-smi", "--query-gpu=" + _SMI_FIELDS, "--format=csv,noheader"])
    return {"visible": visible, "uuids": driver["stdout"].split(), "error": driver["stderr"], "smi": smi}


def _give_gpus_to_job(found: Dict[str, Any]) -> None:
    rows = [row.split(", ") for row in found["smi"]["stdout"].splitlines() if any(u in row for u in found["uuids"])]
    path = os.environ["DLC_MATRIX_JOB"]
    job = _load(path)
    job.update(gpus=found["uuids"], exclusive_gpus=any(row[4].startswith("Exclusive") for row in rows))
    _save(path, job)
    os.environ["DLC_MATRIX_GPUS"] = str(len(found["uuids"]))
    if job["manages_extensions"]:  # an extension is compiled for one kind of GPU
        models = re.sub(r"\W+", "-", " ".join(sorted({row[2] for row in rows})))
        os.environ["TORCH_EXTENSIONS_DIR"] += "-" + models


def main(top: str, visible: str = "") -> None:
    harness = os.path.join(top, "harness")
    settings = _load(os.path.join(harness, SETTINGS_FILE))
    os.remove(os.path.join(harness, SETTINGS_FILE))  # it may contain secrets
    _set_variables(settings)
    count = settings["scheduled_gpus"]
    gpus = _find_gpus(count, visible) if count else None
    _save(os.path.join(top, STARTED_FILE), {"node": socket.gethostname(), "gpus": gpus})
    if gpus:
        if len(gpus["uuids"]) != count:
            sys.exit(_EXIT_NO_GPUS)
        _give_gpus_to_job(gpus)
    os.chdir(top)
    os.execv(sys.executable, [sys.executable, harness])


if __name__ == "__main__":
    main(*sys.argv[1:])

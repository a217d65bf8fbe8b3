"""A cell's container, described once: for the SDK, and for the `docker run` line that repeats it."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from dlc_matrix.errors import HostProblem
from dlc_matrix.host.engine import NO_TELEMETRY
from dlc_matrix.host.network import CERTIFICATE_VARIABLES
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.runtimes.protocol import Job
from dlc_matrix.scheduling.suitability import WAIVER
from dlc_matrix.support.text import digest

HARNESS = "/dlc-matrix/harness"
RESULTS = "/dlc-matrix/results"
SOURCE = "/dlc-matrix/source"
WORKSPACE = "/dlc-matrix/code"
MODELS, EXTENSIONS = "/cache/models", "/cache/extensions"
# Not "dlc_matrix", which the code under test may have installed too.
_INCELL = "dlc_matrix_incell"
# A glob in `pass-env` never takes these: they describe the host, and would break the cell or pick the wrong card.
_HOST_ONLY = frozenset(
    {"PATH", "HOME", "PWD", "TMPDIR", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV"}
    | {"CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "HF_HUB_CACHE"}
)


@dataclass(frozen=True)
class Mount:
    kind: str  # "bind" or "volume"
    source: str
    target: str
    read_only: bool = False


@dataclass(frozen=True)
class Container:
    image: str
    python: str
    gpus: tuple[str, ...]
    env: dict[str, str]
    # Names alone: the values are the caller's, and are never written down.
    passed: tuple[str, ...]
    mounts: tuple[Mount, ...]
    shm_size: int
    memory: int | None


def container_of(job: Job) -> Container:
    cell = job.locked.cell
    # torch's own key is too weak: an extension built for one torch, compiler or card must not load in another.
    compiled = digest(
        job.image.framework_tag,
        job.locked.versions.get("deepspeed"),
        cell.settings.apt,
        cell.settings.setup,
        sorted({gpu.capability or gpu.name for gpu in job.gpus}),
    )
    defaults = {
        **NO_TELEMETRY,
        "HF_HOME": f"{MODELS}/huggingface",
        "TORCH_HOME": f"{MODELS}/torch",
        "TORCH_EXTENSIONS_DIR": f"{EXTENSIONS}/{compiled}/torch",
        "TRITON_CACHE_DIR": f"{EXTENSIONS}/{compiled}/triton",
        **dict.fromkeys(CERTIFICATE_VARIABLES if job.certificates else (), f"{HARNESS}/certificates.pem"),
        **({"NVIDIA_DRIVER_CAPABILITIES": "compute,utility"} if job.gpus else {}),
    }
    fixed = {
        "DLC_MATRIX_JOB": f"{HARNESS}/job.json",
        "DLC_MATRIX_CELL": cell.id,
        "DLC_MATRIX_GPUS": str(len(job.gpus)),
        "DLC_MATRIX_ARTIFACTS": f"{RESULTS}/artifacts",
        # NVIDIA's images say "all", which takes every card where NVIDIA's runtime is the engine's default.
        **({} if job.gpus else {"NVIDIA_VISIBLE_DEVICES": "void"}),
    }
    always = {*job.proxies, *os.environ.keys() & {WAIVER}}
    passed = (_passed(cell, by_name_only=_HOST_ONLY.union(defaults)) | always) - {*cell.env, *fixed}
    env = {**{name: value for name, value in defaults.items() if name not in passed}, **cell.env, **fixed}
    own = host_mounts(cell, job.root)
    caches = [
        Mount("volume", "dlc-matrix-models", MODELS),
        Mount("volume", "dlc-matrix-extensions", EXTENSIONS),
    ]
    mounts = {mount.target: mount for mount in [*caches, *own]}
    return Container(
        job.image.tag,
        job.image.python,
        tuple(gpu.uuid for gpu in job.gpus),
        env,
        tuple(sorted(passed)),
        tuple(mounts.values()),
        cell.settings.shm_size,
        cell.settings.memory,
    )


def host_mounts(cell: Cell, root: Path) -> list[Mount]:
    mounts = []
    for text in cell.settings.mounts:
        source, target, *mode = text.split(":")
        path = (root / os.path.expanduser(source)).resolve()  # noqa: PTH111, as Path's raises for an unknown user
        if not path.exists():
            raise HostProblem("no-mount", f"mounts names {path}, which this host does not have; create it")
        mounts.append(Mount("bind", str(path), target.rstrip("/"), mode == ["ro"]))
    return mounts


def harness_files(job: Job, *, ignored: Sequence[str] | None = None) -> dict[str, bytes]:
    """What goes in HARNESS. With `ignored` the cell copies its own code from SOURCE, as a run by hand must."""
    files = {
        f"{_INCELL}/{path.name}": path.read_bytes() for path in (Path(__file__).parents[1] / "incell").glob("*.py")
    }
    files["__main__.py"] = f"from {_INCELL}.entry import main\n\nraise SystemExit(main())\n".encode()
    files["job.json"] = json.dumps(_orders(job, ignored), indent=2).encode()
    if job.certificates:
        files["certificates.pem"] = job.certificates.read_bytes()
    return files


def _passed(cell: Cell, *, by_name_only: frozenset[str]) -> set[str]:
    return {
        name
        for name in os.environ
        for pattern in cell.settings.pass_env
        if name == pattern or (name not in by_name_only and fnmatchcase(name, pattern))
    }


def _orders(job: Job, ignored: Sequence[str] | None) -> dict[str, object]:
    locked, cell = job.locked, job.locked.cell
    expected: dict[str, str | None] = {name: locked.versions.get(name) for name in cell.packages}
    expected |= {"python": locked.target.python, **dict.fromkeys(cell.absent)}
    if cell.framework == "torch" and cell.cuda:
        expected["cuda"] = locked.cuda
    return {
        "source": SOURCE,
        "workspace": WORKSPACE,
        "results": RESULTS,
        "scratch": "/dlc-matrix/scratch",
        "by_hand": ignored is not None,
        "ignored": ignored or [],
        "workdir": cell.settings.workdir,
        "pytest": [*cell.settings.tests, *cell.settings.pytest_args, *job.pytest_args],
        "workers": cell.settings.workers,
        "timeout": cell.settings.timeout,
        "framework": cell.framework,
        "packages": list(cell.packages),
        "expected": expected,
        "gpus": [gpu.uuid for gpu in job.gpus],
        "deviations": list(map(str, job.deviations)),
    }

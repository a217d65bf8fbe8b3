"""Builds what every runtime puts into a cell: the entry script, the job file and the variables."""

import json
import os
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from dlc_matrix.host.network import CERTIFICATE_VARIABLES, NO_TELEMETRY, NO_WRAPPING
from dlc_matrix.host.snapshot import SnapshotContents
from dlc_matrix.images.layers import list_cuda_build_variables
from dlc_matrix.incell.protocol import INSTALLER_FILE, JOB_FILE, JOB_VARIABLE, JobSpec, encode_job
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.settings import INSTALL_PROJECT
from dlc_matrix.projects.model import LocalInstall
from dlc_matrix.runtimes.base import Job
from dlc_matrix.scheduling.suitability import DISABLE_DRIVER_CHECK, get_capability
from dlc_matrix.util.text import digest

# "install" stops after that step, and "test" leaves it out.
Stage = Literal["all", "install", "test", "shell"]
CODE = "code"
# Not "dlc_matrix", which the code under test may have installed too.
INCELL = "dlc_matrix_incell"
# A glob in `pass-env` never matches these. They describe the host, and would break the cell or pick the wrong GPU.
_HOST_ONLY = frozenset(
    {"PATH", "HOME", "PWD", "TMPDIR", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV"}
    | {"CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "HF_HUB_CACHE"}
)
_CACHE_VARIABLES = ("HF_HOME", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


@dataclass(frozen=True)
class CellPaths:
    """The cell's directories, as the cell sees them."""

    top: str
    caches: str | None  # if None, each library uses its default cache

    @property
    def harness(self) -> str:
        return f"{self.top}/harness"

    @property
    def results(self) -> str:
        return f"{self.top}/results"

    @property
    def source(self) -> str:
        return f"{self.top}/source"


@dataclass(frozen=True)
class Variables:
    values: dict[str, str]
    # The names of variables that come from the caller's environment. Their values are never stored.
    passed: tuple[str, ...]

    @property
    def passed_values(self) -> dict[str, str]:
        return {name: os.environ[name] for name in self.passed}


def build_variables(job: Job, paths: CellPaths) -> Variables:
    cell = job.cell
    certificates = CERTIFICATE_VARIABLES if job.network.certificates else ()
    defaults = {
        **NO_TELEMETRY,
        **(_build_cache_variables(job, paths.caches) if paths.caches else {}),
        **dict.fromkeys(certificates, f"{paths.harness}/certificates.pem"),
    }
    fixed = {
        JOB_VARIABLE: f"{paths.harness}/{JOB_FILE}",
        "DLC_MATRIX_CELL": cell.id,
        "DLC_MATRIX_GPUS": str(len(job.gpus)),
        "DLC_MATRIX_ARTIFACTS": f"{paths.results}/artifacts",
        **({"DLC_MATRIX_DLC": cell.axes["dlc"]} if cell.spec else {}),
        **({"DLC_MATRIX_PART": f"{job.part.index}/{job.part.count}"} if job.part.count > 1 else {}),
    }
    matched = match_pass_env(cell, defaults)
    passed = {*matched, *job.network.proxies, *os.environ.keys() & {DISABLE_DRIVER_CHECK}} - {*cell.env, *fixed}
    values = {**{name: value for name, value in defaults.items() if name not in passed}, **cell.env, **fixed}
    return Variables(values, tuple(sorted(passed)))


def match_pass_env(cell: Cell, reserved: Collection[str] = _CACHE_VARIABLES) -> set[str]:
    """Return the names of the caller's variables that `pass-env` matches."""
    return {
        name
        for name in os.environ
        for pattern in cell.settings.pass_env
        if name == pattern or (name not in _HOST_ONLY and name not in reserved and fnmatchcase(name, pattern))
    }


def list_install_commands(locked: LockedCell) -> list[str]:
    installation = locked.declared.installation
    packages = list(installation.local)
    if installation.directory:
        # Editable, so that an extension is built beside its Python files, where the tests import them from.
        packages.append(LocalInstall(installation.directory, installation.isolated, editable=True))
    commands: list[str] = []
    for command in locked.cell.settings.install:
        commands += map(_pip_install, packages) if command == INSTALL_PROJECT else [command]
    return commands


def _pip_install(package: LocalInstall) -> str:
    argv = ["python", "-m", "pip", "install", "--no-deps"]
    if not package.isolated:
        argv.append("--no-build-isolation")
    if package.editable and not package.path.endswith(".whl"):
        argv.append("-e")
    return shlex.join([*argv, "." if package.path == "." else f"./{package.path}"])


def read_entry_files() -> dict[str, bytes]:
    """Return the code that runs in a cell, as the files of a directory that Python can execute."""
    incell = Path(__file__).parents[1] / "incell"
    files = {f"{INCELL}/{path.name}": path.read_bytes() for path in incell.glob("*.py")}
    files["__main__.py"] = f"from {INCELL}.entry import main\n\nraise SystemExit(main())\n".encode()
    return files


def build_payload(
    job: Job, paths: CellPaths, stage: Stage, *, by_hand: SnapshotContents | None = None, more: Mapping[str, str] = {}
) -> dict[str, bytes]:
    """Return the files that go into the cell, by name.

    `by_hand` is given for a manual run, which copies the code from a mount. `more` holds extra variables for `install`.
    """
    files = read_entry_files()
    files[JOB_FILE] = encode_job(_build_job_spec(job, paths, stage, by_hand))
    if job.network.certificates:
        files["certificates.pem"] = job.network.certificates.read_bytes()
    if stage != "test" and list_install_commands(job.locked):
        files[INSTALLER_FILE] = json.dumps(_build_installer_settings(job, more)).encode()
    return files


def _build_cache_variables(job: Job, directory: str) -> dict[str, str]:
    # torch's own cache key is too weak. An extension built for one torch, compiler or GPU must not load in another.
    compiled = digest(
        job.image.framework_tag,
        job.locked.versions.get("deepspeed"),
        job.cell.settings.apt,
        job.cell.settings.setup,
        sorted({gpu.capability or gpu.name for gpu in job.gpus}),
    )
    return {
        "HF_HOME": f"{directory}/models/huggingface",
        "TORCH_HOME": f"{directory}/models/torch",
        "TORCH_EXTENSIONS_DIR": f"{directory}/extensions/{compiled}/torch",
        "TRITON_CACHE_DIR": f"{directory}/extensions/{compiled}/triton",
        # The driver stores here the code that it compiles from PTX. Its default limit is too small for TensorFlow's.
        "CUDA_CACHE_PATH": f"{directory}/extensions/{compiled}/cuda",
        "CUDA_CACHE_MAXSIZE": str(4 * 2**30),
    }


def _build_installer_settings(job: Job, more: Mapping[str, str]) -> dict[str, object]:
    network = job.network.with_indexes(job.cell.indexes)
    quiet = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_ROOT_USER_ACTION": "ignore", "PIP_NO_CACHE_DIR": "1"}
    env = {**network.installer_variables(), **quiet, **NO_WRAPPING, "PIP_BREAK_SYSTEM_PACKAGES": "1", **more}
    # The install runs without a GPU. If the cell gets some later, compile only for those.
    capabilities = sorted({capability for gpu in job.eligible if (capability := get_capability(gpu))})
    env = {**list_cuda_build_variables(job.locked, capabilities), **env}
    return {"env": env, "netrc": network.netrc.read_text(errors="replace") if network.netrc else None}


def _build_job_spec(job: Job, paths: CellPaths, stage: Stage, by_hand: SnapshotContents | None) -> JobSpec:
    locked, cell, settings = job.locked, job.cell, job.cell.settings
    expected: dict[str, str | None] = {name: locked.releases[name] for name in cell.packages if name in locked.releases}
    expected |= {"python": locked.target.python, **dict.fromkeys(cell.absent)}
    if cell.framework == "torch" and cell.cuda:
        expected["cuda"] = locked.cuda
    copied = list(by_hand.copied) if by_hand else []
    if by_hand and by_hand.history:
        copied.append(".git")
    spec = JobSpec(
        stage=stage,
        source=paths.source,
        workspace=f"{paths.top}/{CODE}",
        results=paths.results,
        scratch=f"{paths.top}/scratch",
        manual=by_hand is not None,
        ignored_paths=by_hand.ignored if by_hand else [],
        copied_paths=copied,
        install=list_install_commands(locked) if stage != "test" else [],
        commands=settings.command,
        # Every runtime gives a cell with commands or coverage an environment of its own.
        disposable_python=bool(settings.command) or settings.coverage,
        pytest_args=[*(() if settings.command else (*settings.tests, *settings.pytest_args)), *job.pytest_args],
        command_line_args=job.pytest_args,
        last_failed=job.last_failed,
        part=job.part.index,
        parts=job.part.count,
        seed=job.seed,
        test_seconds=job.durations.tests,
        setup_seconds=job.durations.setups,
        disabled_marks=cell.env.get("DLC_MATRIX_DISABLE_MARKS", ""),
        timeout=settings.timeout,
        manages_extensions=bool(paths.caches) and "TORCH_EXTENSIONS_DIR" not in (*cell.env, *settings.pass_env),
        framework=cell.framework,
        reads_metrics=bool(settings.metrics) and by_hand is None,
        secret_variables=sorted(match_pass_env(cell)) if by_hand else [],
        packages=list(cell.packages),
        expected_versions=expected,
        gpus=[gpu.uuid for gpu in job.gpus],
        gpu_indexes=[gpu.index for gpu in job.gpus],
        exclusive_gpus=any(gpu.is_exclusive for gpu in job.gpus),
        deviations=list(map(str, job.deviations)),
    )
    shared = (vars(settings).keys() & JobSpec._fields) - {"install", "pytest_args"}
    return spec._replace(**{name: getattr(settings, name) for name in shared})

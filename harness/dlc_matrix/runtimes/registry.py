"""The table of runtimes. The command line and the workflows learn what a runtime can do from here.

To add a runtime, write a subclass of `runtimes.base.Runtime` and add one line to `RUNTIMES`. A runtime's module is
imported only when the runtime is used.
"""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dlc_matrix.engines.connection import choose_default_engine

if TYPE_CHECKING:
    from dlc_matrix.runtimes.base import Runtime
    from dlc_matrix.runtimes.context import RunContext


@dataclass(frozen=True)
class RuntimeInfo:
    # The runtime's class, as "module:Class". Its `name` must be its key in RUNTIMES.
    class_path: str
    # The commands that accept it as --runtime.
    commands: tuple[str, ...] = ("run",)
    # If false, it tests the packages that are already installed, so it needs no lock and no package index.
    uses_lock: bool = True
    # The container engine that it needs, if any, by its key in `engines.connection.ENGINES`.
    engine: str | None = None
    # Whether it uses this machine's Python if the version matches, instead of downloading one.
    uses_local_python: bool = False
    # Whether a cell sees all of the caller's environment variables, whose secrets must then be masked.
    inherits_environment: bool = False
    # Whether the cells run on other machines, so that this one needs no GPU.
    uses_cluster: bool = False
    # The runtime that replaces it when there is no engine, if the user named no runtime and allows substitutes.
    fallback: str | None = None


_CONTAINER_COMMANDS = ("run", "build", "bisect", "support", "doctor", "verify", "command", "shell")

RUNTIMES: dict[str, RuntimeInfo] = {
    "docker": RuntimeInfo(
        "dlc_matrix.runtimes.docker:DockerRuntime", commands=_CONTAINER_COMMANDS, engine="docker", fallback="venv"
    ),
    "podman": RuntimeInfo(
        "dlc_matrix.runtimes.docker:PodmanRuntime", commands=_CONTAINER_COMMANDS, engine="podman", fallback="venv"
    ),
    "venv": RuntimeInfo(
        "dlc_matrix.runtimes.venv:VenvRuntime",
        commands=("run", "build", "bisect", "support", "doctor"),
        uses_local_python=True,
    ),
    "host": RuntimeInfo(
        "dlc_matrix.runtimes.host:HostRuntime", commands=("run", "doctor"), uses_lock=False, inherits_environment=True
    ),
    "kubernetes": RuntimeInfo(
        "dlc_matrix.runtimes.kubernetes.runtime:KubernetesRuntime",
        commands=("run", "bisect", "support", "manifests"),
        uses_cluster=True,
    ),
    "apptainer": RuntimeInfo(
        "dlc_matrix.runtimes.apptainer.runtime:ApptainerRuntime",
        commands=("run", "build", "bisect", "support", "doctor", "shell"),
    ),
    "slurm": RuntimeInfo(
        "dlc_matrix.runtimes.slurm.runtime:SlurmRuntime",
        commands=("run", "build", "bisect", "support", "doctor", "manifests"),
        uses_cluster=True,
    ),
}


def choose_runtime(name: str | None) -> str:
    """Return `name`, or by default the runtime of the engine that is installed."""
    if name:
        return name
    engine = choose_default_engine()
    return next(name for name, info in RUNTIMES.items() if info.engine == engine)


def get_runtime_info(name: str | None) -> RuntimeInfo:
    """Return the entry of the named runtime, or of the default runtime for None."""
    return RUNTIMES[choose_runtime(name)]


def list_runtimes(command: str) -> list[str]:
    """Return the names that a command accepts as --runtime."""
    return [name for name, info in RUNTIMES.items() if command in info.commands]


def uses_lock(name: str | None) -> bool:
    """Tell whether a runtime runs the planned cells. The name may come from a later release's reports."""
    return name not in RUNTIMES or get_runtime_info(name).uses_lock


def load_runtime_class(name: str) -> "type[Runtime]":
    runtime_class: type[Runtime] = pkgutil.resolve_name(RUNTIMES[name].class_path)
    return runtime_class


def create_runtime(name: str, context: "RunContext") -> "Runtime":
    return load_runtime_class(name)(context)

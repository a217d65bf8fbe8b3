"""The settings: their defaults, and how each key is read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from dlc_matrix.matrix import values
from dlc_matrix.matrix.kubernetes import Kubernetes
from dlc_matrix.matrix.measures import Gate, Metric, read_gate, read_metric
from dlc_matrix.matrix.runners import Runners, read_runners

# Stands in `install` for its default, so that `extend-install` can keep that.
INSTALL_PROJECT = ""


@dataclass(frozen=True)
class Settings:
    tests: tuple[str, ...] = ()
    pytest_args: tuple[str, ...] = ()
    workdir: str = "."
    workers: str = "0"
    command: tuple[str, ...] = ()
    project: str | None = None
    requirements: tuple[str, ...] = ()
    ignore_bounds: tuple[str, ...] = ()
    install: tuple[str, ...] = (INSTALL_PROJECT,)
    before: tuple[str, ...] = ()
    copy: tuple[str, ...] = ()
    base: str | None = None
    toolkit: str | None = None
    apt: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    indexes: Mapping[str, str] = field(default_factory=dict)
    as_of: str | None = None
    # This is filled from the `platform` axis, which is among a cell's axes only when it was given a list.
    platform: str | None = None
    pass_env: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    timeout: float = 3600.0
    test_timeout: float = 0.0
    retries: int = 0
    memory: int | None = None
    # A limit, not a reservation. NCCL, DeepSpeed and data loaders all outgrow Docker's 64 MiB.
    shm_size: int = 8 * 2**30
    allow_failure: bool = False
    without_gpu: str = "require"
    substitutes: bool = False
    metrics: tuple[Metric, ...] = ()
    gates: tuple[Gate, ...] = ()
    runs_on: Runners | None = None
    registry: str | None = None
    kubernetes: Kubernetes = field(default_factory=Kubernetes)


Reader = Callable[[object], object]

SINGLE: dict[str, Reader] = {
    "workdir": values.inner_path,
    "workers": values.count_or("per-gpu"),
    "project": values.project,
    "base": values.image_reference,
    "toolkit": values.one_of("runtime", "devel"),
    "as-of": values.day,
    "timeout": values.seconds,
    "test-timeout": values.seconds,
    "retries": values.count,
    "memory": values.size,
    "shm-size": values.size,
    "allow-failure": values.boolean,
    "without-gpu": values.one_of("require", "skip", "cpu"),
    "substitutes": values.boolean,
    "runs-on": read_runners,
    "registry": values.repository,
}
# The reader is for one item. Each of these keys also has an "extend-" form.
LISTS: dict[str, Reader] = {
    "tests": values.text,
    "pytest-args": lambda value: values.scalar(value, "an argument"),
    "command": values.text,
    "requirements": values.inner_path,
    "ignore-bounds": values.package_name,
    "install": values.text,
    "before": values.text,
    "copy": values.inner_path,
    "apt": values.matching(r"[a-z0-9][\w+.:=~-]*", 'one system package, such as "git" or "git=1:2.34"'),
    "setup": values.text,
    "pass-env": values.matching(r"[\w*?\[\]!-]+", 'a variable\'s name or a glob such as "HF_*"'),
    "mounts": values.mount,
    "metrics": read_metric,
    "gates": read_gate,
}
INDEXES = ("pypi", "pytorch", "conda-forge")

"""The codes that say why a cell has its status.

The values are stored as `reason.code` in results.json, so they must not change. The manual's table is generated from
this module by `scripts/tox -e docs`.
"""

from enum import StrEnum
from typing import Self


class ReasonCode(StrEnum):
    """Each member is declared as its value, the status that it comes with, and its description in the manual."""

    status: str
    description: str

    def __new__(cls, value: str, status: str = "", description: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_, member.status, member.description = value, status, description
        return member

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        """Accept a code that a later release wrote, so that its reports can be read and merged."""
        if not isinstance(value, str):
            return None
        unknown = str.__new__(cls, value)
        unknown._name_, unknown._value_, unknown.status, unknown.description = "UNKNOWN", value, "", ""
        return unknown

    def __reduce_ex__(self, protocol: object) -> tuple[type[Self], tuple[str]]:
        """Copy by value. Early releases of Python 3.11 copy by name, which an unknown code does not have."""
        return type(self), (self._value_,)

    PASSED = "passed", "passed", "The tests and gates passed."

    DEVIATIONS = "deviations", "partial", "The tests passed, but on something other than what the matrix asks for."

    TESTS_FAILED = "tests-failed", "failed", "A test failed, had an error or could not be collected."
    GATES_FAILED = "gates-failed", "failed", "The tests passed, but a metric failed its gate."
    NO_TEST_PASSED = "no-test-passed", "failed", "No test was collected, or every test was skipped."
    WRONG_VERSION = "wrong-version", "failed", "The installed or imported version of a package is not the locked one."
    PYTEST_REFUSED = "pytest-refused", "failed", "pytest did not start, for example because of an invalid option."
    PYTEST_FAILED = "pytest-failed", "failed", "No test failed, but pytest exited with an error."
    PARTS_DIFFER = "parts-differ", "failed", "The parts of a split cell collected or divided the tests differently."
    NO_WORKDIR = "no-workdir", "failed", "The `workdir` does not exist in the copy of the code."
    BEFORE_FAILED = "before-failed", "failed", "A `before` command failed."

    CRASHED = "crashed", "crashed", "pytest, one of its workers or the whole cell died."
    LEFT_EARLY = "left-early", "crashed", "pytest stopped before every test had run."
    OUT_OF_MEMORY = "out-of-memory", "crashed", "The cell was killed for exceeding its memory limit."
    NO_REPORT = "no-report", "crashed", "`report` found a cell's directory without its report."
    BAD_REPORT = "bad-report", "crashed", "`report` found a report that is damaged or inconsistent."

    TIMEOUT = "timeout", "timed-out", "The cell exceeded its `timeout`."

    CONFLICT = "conflict", "build-failed", "The cell's requirements cannot be installed together."
    RESOLVE_FAILED = "resolve-failed", "build-failed", "uv failed for a reason other than a conflict."
    NO_HASH = "no-hash", "build-failed", "The index gives no hash for a package."
    NO_SUCH_PYTHON = "no-such-python", "build-failed", "The Python version is not available."
    NO_SUCH_BASE = "no-such-base", "build-failed", "The base image does not exist."
    NO_SUCH_BUILD = "no-such-build", "build-failed", "The framework has no build for this combination of versions."
    UNUSABLE_IMAGE = "unusable-image", "build-failed", "Tests cannot run in the existing image."
    OFF_SPEC = "off-spec", "build-failed", "The image does not meet its DLC specification."
    BAD_PROJECT = "bad-project", "build-failed", "The project's dependencies cannot be read."
    BUILD_FAILED = "build-failed", "build-failed", "The image or the virtual environment did not build."
    INSTALL_FAILED = "install-failed", "build-failed", "An `install` command failed."
    NO_CELL = "no-cell", "build-failed", "The matrix that `init` drafted has no cell to try."

    NO_GPU = "no-gpu", "not-run", "The host has fewer GPUs than the cell asks for."
    SKIPPED_WITHOUT_GPU = (
        "skipped-without-gpu",
        "not-run",
        "The host has too few GPUs, and `without-gpu` says to skip the cell.",
    )
    OVER_BUDGET = "over-budget", "not-run", "The cell did not fit `--budget`. This does not change the exit code."
    GPU_UNUSABLE = "gpu-unusable", "not-run", "A GPU is present, but the cell cannot use it."
    GPU_UNSUPPORTED = "gpu-unsupported", "not-run", "The framework's build does not support this GPU."
    DRIVER_TOO_OLD = "driver-too-old", "not-run", "The NVIDIA driver is too old for the cell's CUDA version."
    NO_ENGINE = "no-engine", "not-run", "The container engine cannot be reached."
    NO_BUILDER = "no-builder", "not-run", "The tools that build images are not installed."
    ENGINE_ERROR = "engine-error", "not-run", "The container engine refused a request."
    NO_INDEX = "no-index", "not-run", "A package index cannot be reached."
    NO_REGISTRY = "no-registry", "not-run", "An image registry cannot be reached, or refused a request."
    NO_DISK = "no-disk", "not-run", "The disk is full, or nearly so."
    NO_MOUNT = "no-mount", "not-run", "A path in `mounts` cannot be mounted."
    NO_PYTHON = "no-python", "not-run", "The `venv` runtime cannot get the cell's Python."
    ENVIRONMENT_CHANGED = "environment-changed", "not-run", "A cached virtual environment was modified."
    NOT_INSTALLED = "not-installed", "not-run", "The `host` runtime does not have what the cell asks for."
    NOT_LOCKED = "not-locked", "not-run", "The lock has no usable entry for the cell."
    UNSUPPORTED = "unsupported", "not-run", "The runtime does not support one of the cell's settings."
    WRONG_PROCESSOR = "wrong-processor", "not-run", "The cell is for another CPU architecture."
    CANCELLED = "cancelled", "not-run", "The run was cancelled before the cell finished."
    REFUSED = "refused", "not-run", "The command stopped on an error before any cell ran."
    UNFINISHED = "unfinished", "not-run", "The run is still in progress, or was killed."
    INTERNAL_ERROR = "internal-error", "not-run", "dlc-matrix met an unexpected error."
    MISSING = "missing", "not-run", "`report` found no result for a planned cell, or for one of its parts."
    NO_CLUSTER = "no-cluster", "not-run", "The cluster cannot be reached."
    CLUSTER_REFUSED = "cluster-refused", "not-run", "The cluster refused a request."
    NO_IMAGE = "no-image", "not-run", "The registry does not have the cell's image."
    UNSCHEDULABLE = "unschedulable", "not-run", "No node of the cluster can run the cell."
    POD_NOT_STARTED = "pod-not-started", "not-run", "The cell's pod did not start."
    POD_LOST = "pod-lost", "not-run", "The cell's pod was evicted or deleted."
    JOB_LOST = "job-lost", "not-run", "The cell's Slurm job was cancelled or preempted, or failed on its node."

"""The checks of `doctor`, which find what would stop a run on this host and suggest a fix for each problem."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import urlsplit

from dlc_matrix.catalog.hardware import find_oldest_driver
from dlc_matrix.catalog.tables import read_table, split_version
from dlc_matrix.engines.base import ContainerEngine, find_image_id
from dlc_matrix.engines.connection import connect_engine
from dlc_matrix.engines.errors import RegistryError
from dlc_matrix.engines.nvidia import check_gpu_support
from dlc_matrix.errors import CellError, HostError
from dlc_matrix.host.architecture import host_architecture
from dlc_matrix.host.network import Network, mask_logins
from dlc_matrix.images.bases import RegistryUnreachableError, make_pull_error
from dlc_matrix.locking.conda import find_newest_python
from dlc_matrix.locking.index import IndexListing
from dlc_matrix.locking.model import Target
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.base import Answer, Level
from dlc_matrix.runtimes.gpu_probe import find_remote_nvidia_smi
from dlc_matrix.scheduling.gpus import Gpu, discover_gpus, filter_by_model, list_mode_warnings
from dlc_matrix.scheduling.suitability import filter_by_image_requirement, find_suitable_gpus
from dlc_matrix.util.concurrency import Cancellation, Once
from dlc_matrix.util.files import cache_directory
from dlc_matrix.util.text import first_line, join_names, pluralize
from dlc_matrix.workflows.host_needs import HostNeeds, get_usual_base

# The disk space for one image with a CUDA build of torch, and for two.
LEAST_GB, AMPLE_GB = 10, 25
_LEAST_WITHOUT_CUDA_GB, _AMPLE_WITHOUT_CUDA_GB = 2, 5


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    message: str  # what was found and, after a semicolon, the fix


def examine(
    network: Network,
    needs: HostNeeds,
    cancellation: Cancellation,
    runtime_checks: Mapping[str, Callable[[], Answer]] = {},
) -> Iterator[Finding]:
    doctor = _Doctor(network, cancellation, needs.engine)
    checks: dict[str, Callable[[], Answer]] = {
        "engine": doctor.engine,
        "builder": doctor.builder,
        "toolkit": lambda: doctor.toolkit(optional="gpus" in needs.tolerated),
        "driver": lambda: _check_driver(doctor.gpus(), needs),
        "gpus": lambda: _check_gpus(doctor.gpus(), doctor.gpu_problems),
        "disk": lambda: doctor.disk(large=needs.large),
        "index": doctor.index,
        "pytorch-index": doctor.pytorch_index,
        "conda-forge": doctor.conda_forge,
        "registry": lambda: doctor.registry(needs.images or [get_usual_base()]),
        **runtime_checks,
    }

    def run_check(name: str) -> Finding:
        if name in needs.unneeded:
            return Finding(name, "unchecked", f"not needed, as {needs.unneeded[name]}")
        try:
            level, message = checks[name]()
        except CellError as error:
            if error.code == ReasonCode.NO_ENGINE and name != "engine":
                return Finding(name, "unchecked", "it needs the engine")
            level, message = "fault", first_line(error.message)
            # Only an unreachable registry has a substitute.
            if name == "registry" and not isinstance(error, RegistryUnreachableError):
                return Finding(name, level, message)
        # A GPU that is present but unusable is always a fault.
        if level == "fault" and name in needs.tolerated and not (name == "gpus" and doctor.has_gpus()):
            found = message.partition("; ")[0]
            return Finding(name, "warning", f"{found}, so this matrix's cells {needs.tolerated[name]}")
        return Finding(name, level, message)

    with ThreadPoolExecutor(len(checks)) as pool:
        yield from pool.map(run_check, checks)


class _Doctor:
    def __init__(self, network: Network, cancellation: Cancellation, engine_name: str | None) -> None:
        self._engine_name = engine_name
        self._network = network
        self._cancellation = cancellation
        self._connection: Once[ContainerEngine] = Once()
        self._gpus: Once[tuple[Gpu, ...]] = Once()
        self.gpu_problems: list[str] = []  # filled by `gpus`

    @property
    def _engine(self) -> ContainerEngine:
        return self._connection.get(None, lambda: connect_engine(self._engine_name))

    def gpus(self) -> tuple[Gpu, ...]:
        """Return the GPUs that a run would find. With a remote engine, those are on the engine's machine."""
        return self._gpus.get(None, self._discover)

    def _discover(self) -> tuple[Gpu, ...]:
        remote = find_remote_nvidia_smi(lambda: self._engine, self._cancellation) if self._engine_name else None
        return discover_gpus(remote, self.gpu_problems.append)

    def has_gpus(self) -> bool:
        try:
            return bool(self.gpus())
        except HostError:
            return True

    def engine(self) -> Answer:
        info = self._engine.info
        traits = {"rootless": info.is_rootless, "from the snap": info.is_snap, "remote": not info.is_local}
        parts = [f"{info.name} {info.version} on {info.architecture}", *filter(traits.get, traits)]
        found = ", ".join([*parts, f"with {info.image_store}"])
        if info.is_snap:
            fix = "keep the project, its `mounts` and DLC_MATRIX_CACHE there, or install Docker's own packages"
            return "warning", f"{found}: it can mount only visible files in your home directory; {fix}"
        return "ok", found

    def builder(self) -> Answer:
        return "ok", self._engine.check_builder()

    def toolkit(self, *, optional: bool) -> Answer:
        """`optional` says that the cells can do without GPUs."""
        if optional and not self.has_gpus():
            return "unchecked", "it needs a GPU"
        try:
            uuids = [gpu.uuid for gpu in self.gpus()]
        except HostError:  # The check of the GPUs reports this.
            uuids = []
        return "ok", check_gpu_support(self._engine.info, uuids)

    def disk(self, *, large: bool) -> Answer:
        directories, factor = [cache_directory(".")], 1.0
        if self._engine_name:
            with contextlib.suppress(HostError):
                info = self._engine.info
                factor = info.disk_factor
                directories += (
                    [info.storage_directory] if info.is_local and os.access(info.storage_directory, os.F_OK) else []
                )
        free, directory = min((shutil.disk_usage(directory).free / 1e9, directory) for directory in directories)
        found = f"{free:.0f} GB free in {directory}"
        if self._engine_name and len(directories) == 1:
            found += " (the engine's disk cannot be seen from here)"
        least, ample = (LEAST_GB, AMPLE_GB) if large else (_LEAST_WITHOUT_CUDA_GB, _AMPLE_WITHOUT_CUDA_GB)
        if free >= ample * factor:
            return "ok", found
        fix = "free some space, as with `dlc-matrix clean`"
        if large:
            fix = f"a CUDA torch takes about {6 * factor:.0f} GB, so {fix}"
        return "warning" if free >= least * factor else "fault", f"{found}; {fix}"

    def index(self) -> Answer:
        address = mask_logins(self._network.default_index)
        if IndexListing("pytest", self._network, None).versions("", as_of=None):
            return "ok", address
        return "fault", f"{address} has no pytest; check the address (it usually ends in /simple), or set indexes.pypi"

    def pytorch_index(self) -> Answer:
        address = self._network.index_url("pytorch")
        try:
            if IndexListing("torch", self._network, "pytorch/cpu").versions("", as_of=None):
                return "ok", mask_logins(address)
        except HostError:
            pass
        host = urlsplit(address).hostname
        return (
            "warning",
            f"{host} does not serve torch, so only PyPI's CUDA builds are available; set indexes.pytorch to a mirror",
        )

    def conda_forge(self) -> Answer:
        version = find_newest_python(Target(host_architecture(), "2.35", "3.12"), self._network, self._cancellation)
        return "ok", f"it has Python {version}"

    def registry(self, images: Sequence[str]) -> Answer:
        missing = [image for image in images if not find_image_id(self._engine, image)]
        for image in missing:
            try:
                self._engine.check_remote_image(image)
            except RegistryError as error:
                raise make_pull_error(self._engine, image, error) from None
        return (
            "ok",
            f"it has {join_names(missing)}" if missing else f"not needed, as the engine has {join_names(images)}",
        )


def _check_driver(gpus: Sequence[Gpu], needs: HostNeeds) -> Answer:
    if not gpus:
        return "unchecked", "it needs a GPU"
    driver = gpus[0].driver
    if needs.gpu_cells is None:
        return _check_driver_for_any_cuda(driver)
    # These are the rules by which a run refuses a cell.
    for cell, locked in needs.gpu_cells:
        if matching := filter_by_model(cell, gpus):
            try:
                usable = find_suitable_gpus(cell, locked, matching, 1, in_container=bool(needs.engine))
                if needs.engine:
                    filter_by_image_requirement(cell, locked, usable, 1)
            except HostError as error:
                return "warning", f"{cell.id} cannot run here: {error.message}"
    return "ok", driver


def _check_driver_for_any_cuda(driver: str) -> Answer:
    for cuda in sorted((row["cuda"] for row in read_table("drivers")), key=split_version):
        if (oldest := find_oldest_driver(cuda)) and split_version(driver) < split_version(oldest):
            return "warning", f"{driver} cannot run CUDA {cuda} or later; upgrade to {oldest}"
    return "ok", driver


def _check_gpus(gpus: Sequence[Gpu], problems: Sequence[str]) -> Answer:
    if gpus:
        found = f"{pluralize(len(gpus), 'GPU')}: {', '.join(dict.fromkeys(gpu.name for gpu in gpus))}"
        warnings = [*problems, *list_mode_warnings(gpus)]
        return "warning" if warnings else "ok", ". ".join([found, *warnings])
    hidden = "CUDA_VISIBLE_DEVICES" in os.environ
    fix = "unset CUDA_VISIBLE_DEVICES" if hidden else "use a host with an NVIDIA GPU and its driver"
    return "fault", f'no GPU is visible; {fix}, or set without-gpu = "cpu" to run what can run'

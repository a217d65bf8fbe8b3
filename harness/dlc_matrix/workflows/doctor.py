"""The `doctor` command: what would keep this host from a run, and the fix for each."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from docker.errors import APIError

from dlc_matrix.catalog.bases import DEFAULT_OS, base_image
from dlc_matrix.catalog.frameworks import releases
from dlc_matrix.catalog.hardware import oldest_driver
from dlc_matrix.catalog.tables import numbers, rows
from dlc_matrix.errors import CellProblem, HostProblem, UsageError
from dlc_matrix.host.engine import Engine, engine_faults, processor
from dlc_matrix.host.network import Network, without_logins
from dlc_matrix.images.bases import NoRegistry, pull_failure
from dlc_matrix.images.buildkit import buildkit_client
from dlc_matrix.images.layers import wanted_base
from dlc_matrix.locking.answers import Asking
from dlc_matrix.locking.conda import newest_python
from dlc_matrix.locking.model import Target
from dlc_matrix.locking.releases import Listing
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.selection import Selection
from dlc_matrix.matrix.systems import os_of
from dlc_matrix.runtimes.gpu_probe import remote_nvidia_smi
from dlc_matrix.scheduling.gpus import Gpu, discover
from dlc_matrix.support.cancellation import Cancellation
from dlc_matrix.support.files import cache_folder
from dlc_matrix.support.once import Once
from dlc_matrix.support.text import counted, first_line, listed
from dlc_matrix.workflows.project import Project

# One CUDA torch with its base, and two.
LEAST_GB, AMPLE_GB = 10, 25
# A matrix can excuse these only where there is no card: one that is there and unusable is always a fault.
_WITHOUT_CARDS = ("gpus", "toolkit")
_TOOLKIT_PROGRAMS = ("nvidia-container-runtime-hook", "nvidia-cdi-hook")
_TOOLKIT_FIX = (
    "install nvidia-container-toolkit, run `nvidia-ctk runtime configure --runtime=docker`, and restart Docker"
)

Level = Literal["ok", "warning", "fault", "unchecked"]
Answer = tuple[Level, str]


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    message: str  # what was found and, after a semicolon, the fix


def tolerated_by(cells: Sequence[Cell]) -> dict[str, str]:
    """The checks that these cells can do without, each with what they do then."""
    tolerated: dict[str, str] = {}
    if cells and all(cell.gpus == "0" or cell.settings.without_gpu != "require" for cell in cells):
        tolerated |= dict.fromkeys(_WITHOUT_CARDS, "run without GPUs, or are skipped")
    if cells and all(cell.settings.substitutes and not cell.image for cell in cells):
        tolerated |= {"engine": "run in virtual environments", "registry": "are built on Debian"}
    return tolerated


def starting_images(project: Project) -> list[str]:
    """What the default cells are built on. Only a lock says which CUDA base, so until then a usual one stands in."""

    def image_of(cell: Cell) -> str:
        if own := cell.image or cell.settings.base:
            return own
        with contextlib.suppress(CellProblem):
            return wanted_base(plan.locker.lock(cell))
        if toolkit := cell.axes.get("toolkit-cuda"):
            return base_image(toolkit, os_of(cell, None), cell.toolkit, cudnn=cell.framework == "tensorflow")
        plain = cell.cpu_build or not (cell.cuda or cell.framework)
        return base_image(None, os_of(cell, None), None, cudnn=False) if plain else _usual_base()

    try:
        plan = project.plan(Selection(), Asking.NOTHING)
    except UsageError:  # which is for `plan` to tell
        return []
    return list(dict.fromkeys(map(image_of, plan.cells)))


def _usual_base() -> str:
    return base_image(releases("torch")["2.8"].default_cuda, DEFAULT_OS, None, cudnn=False)


def examine(
    network: Network, tolerated: Mapping[str, str], images: Sequence[str], cancellation: Cancellation
) -> Iterator[Finding]:
    doctor = _Doctor(network, cancellation)
    checks: dict[str, Callable[[], Answer]] = {
        "engine": doctor.engine,
        "builder": lambda: ("ok", f"BuildKit, through {buildkit_client()}"),
        "toolkit": doctor.toolkit,
        "driver": lambda: _driver(doctor.cards()),
        "gpus": lambda: _gpus(doctor.cards()),
        "disk": doctor.disk,
        "index": doctor.index,
        "pytorch-index": doctor.pytorch_index,
        "conda-forge": doctor.conda_forge,
        "registry": lambda: doctor.registry(images or [_usual_base()]),
    }

    def finding(name: str) -> Finding:
        try:
            level, message = checks[name]()
        except CellProblem as problem:
            if problem.code == "no-engine" and name != "engine":
                return Finding(name, "unchecked", "it needs the engine")
            level, message = "fault", first_line(problem.message)
            if name == "registry" and not isinstance(problem, NoRegistry):  # which has no substitute
                return Finding(name, level, message)
        if level == "fault" and name in tolerated and not (name in _WITHOUT_CARDS and doctor.has_cards()):
            return Finding(name, "warning", f"{message.partition('; ')[0]}, so this matrix's cells {tolerated[name]}")
        return Finding(name, level, message)

    with ThreadPoolExecutor(len(checks)) as pool:
        yield from pool.map(finding, checks)


class _Doctor:
    def __init__(self, network: Network, cancellation: Cancellation) -> None:
        self._network = network
        self._cancellation = cancellation
        self._connection: Once[Engine] = Once()
        self._cards: Once[tuple[Gpu, ...]] = Once()

    @property
    def _engine(self) -> Engine:
        return self._connection.get(None, Engine)

    def cards(self) -> tuple[Gpu, ...]:
        """As a run finds them, which for a remote engine is on its machine."""
        return self._cards.get(None, lambda: discover(remote_nvidia_smi(lambda: self._engine, self._cancellation)))

    def has_cards(self) -> bool:
        try:
            return bool(self.cards())
        except HostProblem:
            return True

    def engine(self) -> Answer:
        return "ok", f"Docker {self._engine.info['ServerVersion']} on {self._engine.processor}"

    def toolkit(self) -> Answer:
        if self._engine.knows_nvidia:
            return "ok", "the engine knows NVIDIA's runtime or devices"
        # `--gpus` needs only this program on the engine's PATH.
        if hook := next(filter(None, map(shutil.which, _TOOLKIT_PROGRAMS)), None):
            return "ok", hook
        return "fault", f"there is no sign of the NVIDIA Container Toolkit; {_TOOLKIT_FIX}"

    def disk(self) -> Answer:
        folders = [cache_folder(".")]
        try:
            images = Path(self._engine.info["DockerRootDir"])
            folders += [images] if os.access(images, os.F_OK) else []
        except HostProblem:
            pass  # the venv runtime needs only the cache
        free, folder = min((shutil.disk_usage(folder).free / 1e9, folder) for folder in folders)
        said = f"{free:.0f} GB free in {folder}" + " (the engine's disk cannot be seen from here)" * (len(folders) == 1)
        if free >= AMPLE_GB:
            return "ok", said
        fix = "a CUDA torch takes about 6 GB, so free some space, as with `dlc-matrix clean`"
        return "warning" if free >= LEAST_GB else "fault", f"{said}; {fix}"

    def index(self) -> Answer:
        address = without_logins(self._network.default_index)
        if Listing("pytest", self._network, None).versions("", as_of=None):
            return "ok", address
        return "fault", f"{address} has no pytest; check the address (it usually ends in /simple), or set indexes.pypi"

    def pytorch_index(self) -> Answer:
        address = self._network.address_of("pytorch")
        try:
            if Listing("torch", self._network, "pytorch/cpu").versions("", as_of=None):
                return "ok", without_logins(address)
        except HostProblem:
            pass
        host = urlsplit(address).hostname
        return (
            "warning",
            f"{host} gives no torch, so only PyPI's CUDA builds can be had; set indexes.pytorch to a mirror",
        )

    def conda_forge(self) -> Answer:
        version = newest_python(Target(processor(), "2.35", "3.12"), self._network, self._cancellation)
        return "ok", f"it has Python {version}"

    def registry(self, images: Sequence[str]) -> Answer:
        lacking = [image for image in images if not self._engine.image_id(image)]
        for image in lacking:
            with engine_faults():
                try:
                    self._engine.api.inspect_distribution(image)  # type: ignore[no-untyped-call]
                except APIError as error:
                    raise pull_failure(image, str(error.explanation)) from None
        return "ok", f"it has {listed(lacking)}" if lacking else f"not needed, as the engine has {listed(images)}"


def _driver(cards: Sequence[Gpu]) -> Answer:
    if not cards:
        return "unchecked", "it needs a GPU"
    driver = cards[0].driver
    majors = {row["cuda"].partition(".")[0]: row["cuda"] for row in rows("drivers")}
    lacking = [major for major, cuda in majors.items() if numbers(driver) < numbers(str(oldest_driver(cuda)))]
    if not lacking:
        return "ok", driver
    return "warning", f"{driver} cannot run CUDA {lacking[0]} or later; upgrade to {oldest_driver(majors[lacking[0]])}"


def _gpus(cards: Sequence[Gpu]) -> Answer:
    if cards:
        return "ok", f"{counted(len(cards), 'GPU')}: {', '.join(dict.fromkeys(card.name for card in cards))}"
    hidden = "CUDA_VISIBLE_DEVICES" in os.environ
    fix = "unset CUDA_VISIBLE_DEVICES" if hidden else "use a host with an NVIDIA card and its driver"
    return "fault", f'no GPU is visible; {fix}, or set without-gpu = "cpu" to run what can run'

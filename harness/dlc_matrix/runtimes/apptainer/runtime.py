"""Runs cells with Apptainer on this machine."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from dlc_matrix.engines.model import Mount
from dlc_matrix.host.architecture import host_architecture, require_architecture
from dlc_matrix.host.locks import this_run
from dlc_matrix.host.snapshot import SnapshotContents
from dlc_matrix.images.builder import Step
from dlc_matrix.images.image import Image
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.results.model import ExitStatus
from dlc_matrix.runtimes.apptainer import checks, program
from dlc_matrix.runtimes.apptainer.images import ImageConverter, find_converted, get_directory, list_directories
from dlc_matrix.runtimes.base import Answer, Job, Output, Preflight, Removable, Runtime, Session
from dlc_matrix.runtimes.container import CONTAINER_PATHS, resolve_host_mounts
from dlc_matrix.runtimes.context import RunContext
from dlc_matrix.runtimes.launching import Launch, build_launch_environment, run_here
from dlc_matrix.runtimes.local import StagedSession, find_container_settings, unpack_code
from dlc_matrix.runtimes.payload import Stage
from dlc_matrix.util.files import cache_directory

# Runs the command in its other arguments, and then removes the directory in its first.
_RUN_AND_REMOVE = 'trap : INT TERM HUP; "$@"; code=$?; rm -rf "$0"; exit $code'


class ApptainerRuntime(Runtime):
    name = "apptainer"
    limits_memory = False  # an ordinary user can seldom create a cgroup

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._converter = ImageConverter(context)

    def find_deviations(self, cell: Cell) -> tuple[Deviation, ...]:
        program.require_apptainer()
        require_architecture(cell, host_architecture())
        return tuple(found for found in find_container_settings(cell) if found.kind == "memory")

    def check(self, cell: Cell, locked: LockedCell | None = None) -> Preflight:
        preflight = super().check(cell, locked)
        resolve_host_mounts(cell, self.context.root)  # raises if a mount is missing
        return preflight

    def prepare(self, locked: LockedCell, step: Step) -> Image:
        return self._converter.prepare(locked, step)

    def publish(self, image: Image, step: Step) -> None:
        self._converter.publish(image, step)

    def publish_metadata(self, image: Image) -> None:
        self._converter.publish_metadata(image)

    @contextlib.contextmanager
    def session(self, source: Path, output: Output, artifacts: Path) -> Iterator[Session]:
        with tempfile.TemporaryDirectory(prefix=this_run().prefix, ignore_cleanup_errors=True) as name:
            top = Path(name)
            unpack_code(source, top / "cell")

            def run(job: Job, stage: Stage) -> ExitStatus:
                return run_here(_set_up(job, top), job, stage, top, output, artifacts, self.context.cancellation)

            yield StagedSession(run)

    def build_manual_command(self, job: Job, contents: SnapshotContents, results: Path, *, shell: bool) -> list[str]:
        """The command works once, because it removes the cell's directory."""
        top = Path(tempfile.mkdtemp(prefix=this_run().prefix))
        source = Mount("bind", str(job.root), CONTAINER_PATHS.source, read_only=True)
        launch = _set_up(job, top, source, Mount("bind", str(results.resolve()), CONTAINER_PATHS.results))
        launch.write_files(job, "shell" if shell else "all", by_hand=contents)
        # The command replaces this process, and then keeps `clean` away from the directory and the image.
        os.set_inheritable(this_run().lock, True)
        variables = {**build_launch_environment(top), "TERM": os.environ.get("TERM", "dumb")}
        isolate = ["env", "-i", *(f"{name}={value}" for name, value in variables.items())]
        return [*isolate, "sh", "-c", _RUN_AND_REMOVE, str(top), *launch.command]

    def list_checks(self, cells: Sequence[Cell]) -> dict[str, Callable[[], Answer]]:
        return {
            "apptainer": checks.check_apptainer,
            "images": partial(checks.check_image_source, self._converter, cells),
        }

    @classmethod
    def find_removable(cls, *, leftovers_only: bool, warn: Callable[[str], None]) -> Iterator[Removable]:
        for directory in list_directories():
            yield from checks.find_unfinished_images(directory)
            if not leftovers_only and directory.is_dir():
                yield from checks.find_unused_images(directory)


def _set_up(job: Job, top: Path, *mounts: Mount) -> Launch:
    directory, caches = top / "cell", cache_directory("cells")
    program.create_mount_points(job, directory, caches, *mounts)
    image = find_converted(job.image, get_directory(job.cell, job.root))
    return program.describe_launch(job, image, directory, caches, *mounts, gpus=bool(job.gpus))

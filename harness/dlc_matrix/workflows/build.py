"""Builds cells' images."""

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dlc_matrix.engines.base import Log
from dlc_matrix.errors import CellError, HostError
from dlc_matrix.images.bases import RegistryUnreachableError
from dlc_matrix.images.builder import Action, Step
from dlc_matrix.images.image import Image
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.runtimes.base import Runtime
from dlc_matrix.scheduling.order import order_for_building
from dlc_matrix.util.files import BUILD_LOGS, cache_directory
from dlc_matrix.util.text import format_duration
from dlc_matrix.workflows.lock import lock_missing
from dlc_matrix.workflows.preflight import RuntimeSelector
from dlc_matrix.workflows.progress import Progress
from dlc_matrix.workflows.project import Plan, Project

Built = dict[str, Image | CellError]


def count_builders() -> int:
    """A build is by turns download, disk and processor, so two overlap well even on a small machine."""
    return max(2, min(4, (os.cpu_count() or 1) // 4))


def build(
    project: Project, plan: Plan, host: RuntimeSelector, progress: Progress, *, verify: bool = False, push: bool = False
) -> Built:
    """The `build` and `verify` commands. They need no GPU."""
    built: Built = {}
    admitted = {}
    for cell in plan.cells:
        try:
            admitted[cell.id] = host.check_build(cell)
        except CellError as problem:
            built[cell.id] = problem
    locked = lock_missing(project, plan, [cell for cell in plan.cells if cell.id in admitted], progress)

    def attempt(found: LockedCell | CellError) -> Image | CellError:
        if isinstance(found, CellError):
            return found
        try:
            admission, log = admitted[found.cell.id], cache_directory(BUILD_LOGS) / f"{found.cell.id}.txt"
            log.write_bytes(b"")
            prepare = admission.runtime.verify if verify else admission.runtime.prepare
            step = make_step_reporter(found.cell, log, progress)
            image = plan.locker.install_or_substitute(found, lambda variant: prepare(variant, step))
            if verify:  # which shows the differences itself
                return image
            image.require_spec()
            if push:
                admission.runtime.publish(image, make_step_reporter(found.cell, log, progress))
                _leave_notes(admission.runtime, image, progress)
            return dataclasses.replace(image, substitutions=(*admission.deviations, *image.substitutions))
        except CellError as problem:
            return problem

    with ThreadPoolExecutor(count_builders()) as pool:
        ids = [cell.id for cell in order_for_building(plan.cells) if cell.id in locked]
        built |= zip(ids, pool.map(attempt, [locked[id_] for id_ in ids]), strict=True)
    return {cell.id: built[cell.id] for cell in plan.cells}


def _leave_notes(runtime: Runtime, image: Image, progress: Progress) -> None:
    """Only a cluster's runner needs them, and a registry may refuse to move a tag."""
    try:
        runtime.publish_metadata(image)
    except HostError as problem:
        progress.warn(f"{image.locked.cell.id}: a runner without Docker will not find the image: {problem}")


def make_step_reporter(cell: Cell, log: Path, progress: Progress) -> Step:
    """Shows each step of a cell's build, and writes what it prints to the log."""

    @contextlib.contextmanager
    def step(title: str, action: Action = "build", waited: Callable[[], float] = float) -> Iterator[Log]:
        subject, started = f"{title} for {cell.id}", time.monotonic()
        with (
            progress.task(f"{action}ing {subject}") as update,
            log.open("a", encoding="utf-8", errors="replace", buffering=1) as file,
        ):

            def write(line: str) -> None:
                file.write(f"{line}\n")
                if detail := re.sub(r"^#\d+ (\d+\.\d+ )?|^\$ .*", "", line).strip():
                    update(detail)

            file.write(f"== {action}ing {title}\n")
            try:
                yield write
            except RegistryUnreachableError:
                # The cell goes on, so no result will say what became of this step.
                if cell.settings.substitutes and not cell.image:
                    progress.note(f"no registry answers for {title}, so {cell.id} uses the substitute Debian base")
                raise
        done = "built" if action == "build" else f"{action}ed"
        progress.note(f"{done} {subject} in {format_duration(time.monotonic() - started - waited())}")

    return step

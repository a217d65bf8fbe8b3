"""Builds cells' images."""

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Iterator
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
    """Return how many cells to build at once. A build alternates between network, disk and CPU, so two overlap well."""
    return max(2, min(4, (os.cpu_count() or 1) // 4))


def build(
    project: Project,
    plan: Plan,
    runtimes: RuntimeSelector,
    progress: Progress,
    *,
    verify: bool = False,
    push: bool = False,
) -> Built:
    """Return each cell's image, or the error that prevented it. Building needs no GPU."""
    built: Built = {}
    preflights = {}
    for cell in plan.cells:
        try:
            preflights[cell.id] = runtimes.check_build(cell)
        except CellError as error:
            built[cell.id] = error
    locked = lock_missing(project, plan, [cell for cell in plan.cells if cell.id in preflights], progress)

    def build_cell(outcome: LockedCell | CellError) -> Image | CellError:
        if isinstance(outcome, CellError):
            return outcome
        try:
            preflight, log = preflights[outcome.cell.id], cache_directory(BUILD_LOGS) / f"{outcome.cell.id}.txt"
            log.write_bytes(b"")
            prepare = preflight.runtime.verify if verify else preflight.runtime.prepare
            step = make_step_reporter(outcome.cell, log, progress)
            image = plan.locker.install_or_substitute(outcome, lambda variant: prepare(variant, step))
            if verify:  # the caller reports any differences from the spec
                return image
            image.require_spec()
            if push:
                preflight.runtime.publish(image, make_step_reporter(outcome.cell, log, progress))
                _publish_metadata(preflight.runtime, image, progress)
            return dataclasses.replace(image, substitutions=(*preflight.deviations, *image.substitutions))
        except CellError as error:
            return error

    with ThreadPoolExecutor(count_builders()) as pool:
        ids = [cell.id for cell in order_for_building(plan.cells) if cell.id in locked]
        built |= zip(ids, pool.map(build_cell, [locked[id_] for id_ in ids]), strict=True)
    return {cell.id: built[cell.id] for cell in plan.cells}


def _publish_metadata(runtime: Runtime, image: Image, progress: Progress) -> None:
    """A failure is only a warning, as only runners without Docker need the metadata and a tag may be immutable."""
    try:
        runtime.publish_metadata(image)
    except HostError as error:
        progress.warn(f"{image.locked.cell.id}: a runner without Docker will not find the image: {error}")


def make_step_reporter(cell: Cell, log: Path, progress: Progress) -> Step:
    """Return a function that shows each step of a cell's build, and writes the step's output to the log."""

    @contextlib.contextmanager
    def step(title: str, action: Action = "build") -> Iterator[Log]:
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
                # The cell continues on a substitute, so no error will explain why this step stopped.
                if cell.settings.substitutes and not cell.image:
                    progress.note(f"no registry answers for {title}, so {cell.id} uses the substitute Debian base")
                raise
        done = "built" if action == "build" else f"{action}ed"
        progress.note(f"{done} {subject} in {format_duration(time.monotonic() - started)}")

    return step

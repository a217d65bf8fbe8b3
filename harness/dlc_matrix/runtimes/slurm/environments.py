"""Decides what a job runs in: the cell's image under Apptainer, or else a virtual environment."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from dlc_matrix.errors import ALLOW_SUBSTITUTES, HostError
from dlc_matrix.host.network import UNREACHABLE
from dlc_matrix.images.builder import Step
from dlc_matrix.images.image import Image
from dlc_matrix.images.venv_copies import private_copy
from dlc_matrix.images.venvs import VenvBuilder
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.apptainer import program
from dlc_matrix.runtimes.apptainer.images import find_converted, get_own_directory, list_held
from dlc_matrix.runtimes.base import Job
from dlc_matrix.runtimes.context import RunContext
from dlc_matrix.runtimes.launching import Launch
from dlc_matrix.runtimes.local import refuse_stray_configuration
from dlc_matrix.runtimes.payload import CellPaths
from dlc_matrix.runtimes.slurm.directories import CELL, JobDirectory, create_own_directory
from dlc_matrix.runtimes.venv import INHERITED_VARIABLES, VenvRuntime, build_image_variables

CACHES = "cells"


def require_substitute(cell: Cell, error: HostError) -> None:
    """Raise unless a virtual environment may replace the image that `error` says cannot be had."""
    unreachable = error.code == ReasonCode.NO_REGISTRY and UNREACHABLE.search(error.message)
    if cell.image or not (unreachable or error.code in (ReasonCode.NO_ENGINE, ReasonCode.NO_IMAGE)):
        raise error
    if not cell.settings.substitutes:
        summary, newline, detail = error.message.partition("\n")
        message = f"{summary}, or {ALLOW_SUBSTITUTES} to use a virtual environment{newline}{detail}"
        raise HostError(error.code, message) from None


def build_venv(locked: LockedCell, images: Path, context: RunContext, step: Step) -> Image:
    """Build the environment, and the Python for it, where the nodes can see them."""
    unmet = [found for found in VenvRuntime(context).find_deviations(locked.cell) if found.kind != "memory"]
    builder = VenvBuilder(context.network(), context.cancellation, shared=create_own_directory(images))
    image = builder.prepare_image(locked, step)
    substitutions = (Deviation("runtime", "apptainer", "venv"), *unmet, *image.substitutions)
    return dataclasses.replace(image, substitutions=substitutions)


def describe_launch(job: Job, images: Path, directory: Path, environment: Path) -> Launch:
    """Return how to start the cell of the job in `directory`."""
    top, caches = directory / CELL, get_own_directory(images) / CACHES
    if not job.image.on_host:
        return program.describe_launch(job, environment, top, caches, gpus=bool(job.placement.gpus))
    python, defaults = f"{environment}/bin/python", build_image_variables(job.cell)
    return Launch(top, CellPaths(str(top), str(caches)), python, defaults=defaults, kept=INHERITED_VARIABLES)


def set_up_environment(job: Job, images: Path, directory: JobDirectory) -> Path:
    """Return the image, or a copy of the virtual environment, that is the job's until its directory is removed."""
    top, caches = directory.path / CELL, get_own_directory(images) / CACHES
    caches.mkdir(exist_ok=True)
    with _open_environment(job, images, top, caches) as environment:
        directory.hold(environment)
    return environment


@contextlib.contextmanager
def _open_environment(job: Job, images: Path, top: Path, caches: Path) -> Iterator[Path]:
    if not job.image.on_host:
        program.create_mount_points(job, top, caches)
        yield find_converted(job.image, images)
        return
    if not job.cell.settings.command:
        refuse_stray_configuration(top, job.cell.settings.workdir, "slurm.images")
    with private_copy(Path(job.image.tag), is_taken=lambda copy: copy in list_held(images)) as (copy, _):
        yield copy

"""Finds what `clean` removes: everything that dlc-matrix created and that no run is using."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from dlc_matrix.engines.base import ContainerEngine
from dlc_matrix.engines.connection import connect_engine, list_installed_engines
from dlc_matrix.errors import HostError
from dlc_matrix.host import checkouts
from dlc_matrix.host.locks import find_live_runs, temporary_prefix
from dlc_matrix.images.layers import REPOSITORY
from dlc_matrix.runtimes.base import Removable
from dlc_matrix.runtimes.container import VOLUMES
from dlc_matrix.runtimes.container_labels import RUN_LABEL, find_abandoned_containers, is_abandoned
from dlc_matrix.runtimes.registry import RUNTIMES, load_runtime_class
from dlc_matrix.util.files import BUILD_LOGS, cache_directory

_OWN_TAG = re.compile(rf"{REPOSITORY}:([a-z]+-[0-9a-f]{{16}}|base-\w+-\w+)")
# Matches the steps of dlc-matrix's Dockerfiles.
_OWN_STEP = re.compile(r"/run/secrets/network|/opt/conda|mkdir -p \$\{FOLDERS\} && find /tmp /var/tmp")
# The names that dlc-matrix uses in each cache directory. Other names are kept, as DLC_MATRIX_CACHE may be shared.
_BUILT = {"venvs": r"[0-9a-f]{16}", "pythons": r"3\.\d+\.\d+\w*"}
_SHARED = {
    "init": "uv",
    "symbols": r"format-\d+",
    "cells": "models|extensions",
    "by-hand": r"[0-9a-f]{16}",
    checkouts.CACHE: r"[0-9a-f]{16}\.git",
}


def find_removable(*, leftovers_only: bool, warn: Callable[[str], None]) -> Iterator[Removable]:
    """Yield what can be removed. An item is known to be unused only now, so remove it before taking the next."""
    for name in reversed(RUNTIMES):  # a runtime may hold on to what an earlier one creates
        yield from load_runtime_class(name).find_removable(leftovers_only=leftovers_only, warn=warn)
    for engine in _connect_engines(warn):
        yield from _find_engine_leftovers(engine)
        if not leftovers_only:
            yield from _find_engine_caches(engine)
    for parent in (Path(tempfile.gettempdir()), cache_directory("sessions")):
        for path in parent.glob(f"{temporary_prefix()}*-*"):
            if path.name.split("-")[3] not in find_live_runs():
                yield _make_directory_item(path)
    if not leftovers_only:
        yield from (_make_directory_item(path) for path in _list_cached(_BUILT) if not _is_in_use(str(path)))
        yield from (_make_directory_item(path) for path in _list_cached(_SHARED) if not find_live_runs())
        if any(cache_directory(BUILD_LOGS).iterdir()) and not find_live_runs():
            yield _make_directory_item(cache_directory(BUILD_LOGS))


def _connect_engines(warn: Callable[[str], None]) -> list[ContainerEngine]:
    engines = {}
    for name in list_installed_engines():
        try:
            engine = connect_engine(name)
        except HostError:
            warn(f"no {name.capitalize()} engine answers, so its images and containers are not cleaned")
        else:
            # DOCKER_HOST may lead to the same Podman.
            engines[engine.info.name, engine.info.storage_directory] = engine
    return list(engines.values())


def _list_cached(patterns: dict[str, str]) -> list[Path]:
    return [
        path
        for name, pattern in patterns.items()
        for path in cache_directory(name).iterdir()
        if re.fullmatch(pattern, path.name)
    ]


def _make_directory_item(path: Path) -> Removable:
    return Removable("folder", str(path), partial(shutil.rmtree, path))


def _is_in_use(name: str) -> bool:
    return any(name in used for used in find_live_runs().values())


def _find_engine_leftovers(engine: ContainerEngine) -> Iterator[Removable]:
    for name in find_abandoned_containers(engine):
        yield Removable("container", name, partial(engine.remove_container, name))
    for image in engine.list_untagged_images(RUN_LABEL):  # left by an `install` step
        if is_abandoned(image.labels):
            yield Removable("image", image.id, partial(engine.remove_image, image.id, keep_parents=True))


def _find_engine_caches(engine: ContainerEngine) -> Iterator[Removable]:
    # This comes first, because what a killed build left can hold on to an image.
    if not find_live_runs() and (ids := engine.find_build_cache(_OWN_STEP)):
        yield Removable("build cache", f"({len(ids)} steps)", partial(engine.remove_build_cache, ids))
    busy = [container for container in engine.list_containers() if not is_abandoned(container.labels)]
    for image in sorted(engine.list_images(REPOSITORY), key=lambda image: -image.created):
        if all(container.image_id != image.id for container in busy):
            tags = (tag for tag in image.tags if _OWN_TAG.fullmatch(tag) and not _is_in_use(tag))
            yield from (Removable("image", tag, partial(engine.remove_image, tag)) for tag in tags)
    if find_live_runs():
        return
    mounted = {volume for container in busy for volume in container.volumes}
    for volume in engine.list_volumes():
        if volume in VOLUMES.values() and volume not in mounted:
            yield Removable("volume", volume, partial(engine.remove_volume, volume))

"""The `clean` command: what this tool made, and no run is using."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dlc_matrix.errors import HostError
from dlc_matrix.host import checkouts
from dlc_matrix.host.engine import Engine, engine_faults
from dlc_matrix.host.presence import folder_prefix, live_runs
from dlc_matrix.images.layers import REPOSITORY
from dlc_matrix.runtimes import neighbours
from dlc_matrix.runtimes.container import VOLUMES
from dlc_matrix.util.files import BUILD_LOGS, cache_directory

_OWN_TAG = re.compile(rf"{REPOSITORY}:([a-z]+-[0-9a-f]{{16}}|base-\w+-\w+)")
# How BuildKit describes the steps of this tool's Dockerfiles.
_OWN_STEP = re.compile(r"/run/secrets/network|/opt/conda|mkdir -p \$\{FOLDERS\} && find /tmp /var/tmp")
# The names that this tool gives within each cache folder. DLC_MATRIX_CACHE may be a folder that holds other things.
_BUILT = {"venvs": r"[0-9a-f]{16}", "pythons": r"3\.\d+\.\d+\w*"}
_SHARED = {
    "init": "uv",
    "cells": "models|extensions",
    "by-hand": r"[0-9a-f]{16}",
    checkouts.CACHE: r"[0-9a-f]{16}\.git",
}


@dataclass(frozen=True)
class Item:
    kind: str
    name: str
    remove: Callable[[], object]


def find_removable(*, leftovers_only: bool, warn: Callable[[str], None]) -> Iterator[Item]:
    """Each is judged as it is given, so remove it before asking for the next."""
    try:
        engine = Engine()
    except HostError:
        warn("no Docker engine answers, so only files are cleaned")
    else:
        with engine_faults():
            yield from _leftovers_on(engine)
            if not leftovers_only:
                yield from _built_on(engine)
    for parent in (Path(tempfile.gettempdir()), cache_directory("sessions")):
        for path in parent.glob(f"{folder_prefix()}*-*"):
            if path.name.split("-")[3] not in live_runs():
                yield _folder(path)
    if not leftovers_only:
        yield from (_folder(path) for path in _cached(_BUILT) if not _in_use(str(path)))
        yield from (_folder(path) for path in _cached(_SHARED) if not live_runs())
        if any(cache_directory(BUILD_LOGS).iterdir()) and not live_runs():
            yield _folder(cache_directory(BUILD_LOGS))


def _cached(patterns: dict[str, str]) -> list[Path]:
    return [
        path
        for name, pattern in patterns.items()
        for path in cache_directory(name).iterdir()
        if re.fullmatch(pattern, path.name)
    ]


def _folder(path: Path) -> Item:
    return Item("folder", str(path), partial(shutil.rmtree, path))


def _in_use(name: str) -> bool:
    return any(name in used for used in live_runs().values())


def _leftovers_on(engine: Engine) -> Iterator[Item]:
    api = engine.api
    for name in neighbours.abandoned_containers(engine):
        yield Item("container", name, partial(api.remove_container, name, force=True, v=True))
    for image in api.images(filters={"label": neighbours.RUN, "dangling": True}):  # what an `install` left
        if neighbours.is_abandoned(image["Labels"]):
            yield Item("image", image["Id"], partial(api.remove_image, image["Id"], noprune=True))


def _built_on(engine: Engine) -> Iterator[Item]:
    api = engine.api
    containers = api.containers(all=True)
    busy = [found for found in containers if not neighbours.is_abandoned(found["Labels"] or {})]
    for image in sorted(api.images(REPOSITORY), key=lambda image: -image["Created"]):
        if all(found["ImageID"] != image["Id"] for found in busy):
            tags = (tag for tag in image["RepoTags"] if _OWN_TAG.fullmatch(tag) and not _in_use(tag))
            yield from (Item("image", tag, partial(api.remove_image, tag)) for tag in tags)
    if live_runs():
        return
    mounted = {mount.get("Name") for found in busy for mount in found["Mounts"]}
    for volume in api.volumes()["Volumes"] or ():
        if volume["Name"] in VOLUMES.values() and volume["Name"] not in mounted:
            yield Item("volume", volume["Name"], partial(api.remove_volume, volume["Name"]))
    if ids := _own_steps(api.df().get("BuildCache") or []):
        prune = partial(api.prune_builds, filters={"id": "|".join(ids)}, all=True)  # type: ignore[arg-type]
        yield Item("build cache", f"({len(ids)} steps)", prune)


def _own_steps(records: list[dict[str, Any]]) -> list[str]:
    """With the steps below them, which hold on to the layers. BuildKit keeps those that another build stands on."""
    parents = {record["ID"]: record.get("Parents") or [record.get("Parent")] for record in records}
    pending = [record["ID"] for record in records if _OWN_STEP.search(record["Description"]) and not record["InUse"]]
    found: dict[str, None] = {}
    while pending:
        if (step := pending.pop()) in parents and step not in found:
            found[step] = None
            pending += parents[step]
    return list(found)

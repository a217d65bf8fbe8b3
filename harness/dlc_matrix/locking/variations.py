"""Locks variations of a cell for `bisect`, changing the requested packages and as little else as possible."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

from dlc_matrix.errors import UsageError
from dlc_matrix.host.network import Network
from dlc_matrix.locking.limits import get_released_versions
from dlc_matrix.locking.locker import Locker
from dlc_matrix.locking.lockfile import Lock, Resolution, read_lock
from dlc_matrix.locking.model import Conflict, LockedCell, ResolveRequest
from dlc_matrix.locking.resolver import Resolver, UpdatePolicy
from dlc_matrix.matrix.axes import sort_axes
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.versions import parse_version_spec
from dlc_matrix.projects.declarations import Declarations
from dlc_matrix.util.concurrency import Cancellation


class Variations:
    """Each variation is resolved in a temporary lock, so matrix.lock does not change."""

    def __init__(
        self, lock: Lock, declarations: Declarations, network: Callable[[], Network], cancellation: Cancellation
    ) -> None:
        self._choices = lock.choices
        self._declarations = declarations
        self._network = network
        self._cancellation = cancellation

    def as_of(self, cell: Cell, day: str) -> LockedCell:
        dated = dataclasses.replace(cell, settings=dataclasses.replace(cell.settings, as_of=day))
        return self._make_locker({}, {}).lock(dated)

    def in_file(self, like: LockedCell, path: Path) -> LockedCell:
        """Return the cell with the pins that another lock file has for it."""
        try:
            resolutions = read_lock(path).resolutions
        except UsageError:
            raise UsageError(f"{path} cannot be read as a lock file; pass an earlier matrix.lock") from None
        usable = [
            (request.target, resolution.cells, resolution.result)
            for request, resolution in resolutions.items()
            if request.target.platform == like.target.platform and not isinstance(resolution.result, Conflict)
        ]
        # A cell's id changes with its axes, so a lock's only entry is used whatever its id.
        found = usable if len(usable) == 1 else [entry for entry in usable if like.cell.id in entry[1]]
        if not found:
            raise UsageError(f"{path} has no packages for {like.cell.id}; pass a lock that has this cell, or a date")
        target, _, pins = found[0]
        if target.python.split(".")[:2] != like.target.python.split(".")[:2]:
            raise UsageError(
                f"{path} is for Python {target.python}, but the cell has {like.target.python}; "
                "set the cell's python to the same version"
            )
        return dataclasses.replace(like, pins=pins, target=dataclasses.replace(like.target, python=target.python))

    def of(self, start: LockedCell, versions: Mapping[str, str]) -> LockedCell:
        """Lock the cell with these versions. The framework and exact versions stay, and the rest stay if they can."""
        cell = start.cell
        released = {name for name, spec in cell.packages.items() if not (spec.git or spec.nightly)}
        held = {
            name: start.versions[name]
            for name in released & start.versions.keys()
            if cell.packages[name].exact or name == cell.framework or not cell.get_options(name).isolated
        }
        varied = _pin_axes(cell, {**held, **versions}, start.target.python)
        earlier = {ResolveRequest(start.target, ()): Resolution((cell.id,), start.pins)}
        return self._make_locker(self._choices, earlier).lock(
            varied, floating=released - held.keys() - versions.keys(), trusted=get_released_versions(start.pins)
        )

    def _make_locker(self, choices: dict[str, str | Conflict], resolutions: dict[ResolveRequest, Resolution]) -> Locker:
        lock = Lock(dict(choices), resolutions)
        return Locker(Resolver(lock, UpdatePolicy.MISSING, self._network, self._cancellation), self._declarations)


def _pin_axes(cell: Cell, versions: Mapping[str, str], python: str) -> Cell:
    exact = {name: parse_version_spec(f"=={version.partition('+')[0]}").text for name, version in versions.items()}
    axes = {**cell.axes, **exact, "python": python}
    places = {**dict.fromkeys(axes, "the matrix"), **cell.places}
    return dataclasses.replace(cell, axes={axis: axes[axis] for axis in sort_axes(axes)}, places=places)

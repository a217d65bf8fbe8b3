"""Chooses each cell's runtime, and checks before anything is built that the cell can run there."""

import dataclasses
from collections.abc import Callable

from dlc_matrix.errors import HostError
from dlc_matrix.host.network import CERTIFICATE_VARIABLES, Network
from dlc_matrix.host.secrets import find_secret_variables, find_secrets
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.base import Preflight, Runtime
from dlc_matrix.runtimes.context import RunContext
from dlc_matrix.runtimes.payload import match_pass_env
from dlc_matrix.runtimes.registry import choose_runtime, create_runtime, get_runtime_info
from dlc_matrix.workflows.project import Project


class RuntimeSelector:
    """Uses the runtime that the user named. If they named none, it uses the default runtime or its fallback."""

    def __init__(self, project: Project, name: str | None) -> None:
        self.context = RunContext(project.root, project.network, project.cancellation, get_runtime_info(name).engine)
        self.preferred = create_runtime(choose_runtime(name), self.context)
        fallback = None if name else get_runtime_info(None).fallback
        self._fallback = create_runtime(fallback, self.context) if fallback else None

    def check(self, cell: Cell, locked: LockedCell | None = None) -> Preflight:
        """Check that the cell can be built and run. Raise HostError if it cannot."""
        return self._with_fallback(cell, lambda runtime: runtime.check(cell, locked))

    def check_build(self, cell: Cell) -> Preflight:
        """Check that the cell can be built. Raise HostError if it cannot."""
        return self._with_fallback(cell, lambda runtime: runtime.check_build(cell))

    def _with_fallback(self, cell: Cell, check: Callable[[Runtime], Preflight]) -> Preflight:
        try:
            return check(self.preferred)
        except HostError as error:
            # A cell that names an existing image has no substitute.
            if not self._fallback or error.code != ReasonCode.NO_ENGINE or not cell.settings.substitutes or cell.image:
                raise
        preflight = check(self._fallback)
        substitution = Deviation("runtime", self.preferred.name, self._fallback.name)
        return dataclasses.replace(preflight, deviations=(substitution, *preflight.deviations))


def collect_secrets(cell: Cell, network: Network, runtime: str | None) -> dict[str, str]:
    """Return the secrets that could appear in the cell's output."""
    names = match_pass_env(cell) - {*cell.env, *CERTIFICATE_VARIABLES}
    if get_runtime_info(runtime).inherits_environment:
        names.update(find_secret_variables())
    return find_secrets(names, network.with_indexes(cell.indexes))

"""CPU architectures, under the names that the matrix uses: x86_64 and aarch64."""

import platform

from dlc_matrix.errors import HostError
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.reasons import ReasonCode

# Debian's name for each architecture, which container engines and Kubernetes use too.
DEBIAN_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_ALIASES = {alias: name for name, alias in DEBIAN_ARCHITECTURES.items()}


def normalize_architecture(name: str | None) -> str:
    """Translate another tool's name for an architecture. A missing name means this machine's architecture."""
    name = (name or platform.machine()).lower()
    return _ALIASES.get(name, name)


def host_architecture() -> str:
    return normalize_architecture(platform.machine())


def require_architecture(cell: Cell, available: str) -> None:
    wanted = cell.settings.platform or host_architecture()
    if wanted != available:
        fix = f"choose a DLC for {available}" if cell.spec else f'set platform = "{available}"'
        raise HostError(
            ReasonCode.WRONG_PROCESSOR,
            f"the cell is for {wanted}, and would run on {available}; use another host, or {fix}",
        )

"""The secrets that a cell's output may hold."""

from dlc_matrix.host.network import CERTIFICATE_VARIABLES, Network
from dlc_matrix.host.secrets import inherited_secrets, secrets_of
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.runtimes.orders import asked_for


def secrets_for(cell: Cell, network: Network, runtime: str | None) -> dict[str, str]:
    passed = asked_for(cell) - {*cell.env, *CERTIFICATE_VARIABLES}
    if runtime == "host":  # whose cells see all of the caller's variables
        passed.update(inherited_secrets())
    return secrets_of(passed, network.with_indexes(cell.indexes))

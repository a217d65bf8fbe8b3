"""The services that the cells and runtimes of one run share."""

import uuid
from collections.abc import Callable
from pathlib import Path

from dlc_matrix.engines.base import ContainerEngine
from dlc_matrix.engines.connection import connect_engine
from dlc_matrix.errors import HostError
from dlc_matrix.host.network import Network
from dlc_matrix.runtimes.container_labels import find_busy_gpus, remove_abandoned_containers
from dlc_matrix.scheduling.leases import GpuPool
from dlc_matrix.util.concurrency import Cancellation, Once


class RunContext:
    """Each run has its own context, so that cancelling one run leaves the others in the process alone."""

    def __init__(
        self, root: Path, network: Callable[[], Network], cancellation: Cancellation, engine_name: str | None = None
    ) -> None:
        """Without `engine_name`, the engine that is installed is used."""
        # Labels what the run creates on a cluster.
        self.run_id = uuid.uuid4().hex[:12]
        # The directory of the code under test.
        self.root = root
        # A function, because the network settings are read on first use.
        self.network = network
        self.cancellation = cancellation
        self.gpu_pool = GpuPool(cancellation, self._find_gpus_in_containers)
        self._engine_name = engine_name
        self._engine: Once[ContainerEngine] = Once()

    @property
    def engine(self) -> ContainerEngine:
        """The container engine, which is connected on first use. Raises HostError if there is none."""
        return self._engine.get(None, lambda: _connect_engine(self._engine_name))

    def _find_gpus_in_containers(self) -> set[str]:
        """Return the GPUs that containers hold. Runtimes without containers must avoid these too."""
        try:
            engine = self.engine
        except HostError:
            return set()
        remove_abandoned_containers(engine)
        return find_busy_gpus(engine)


def _connect_engine(name: str | None) -> ContainerEngine:
    engine = connect_engine(name)
    remove_abandoned_containers(engine)
    return engine

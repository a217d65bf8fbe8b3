"""A quicker way to a layer of wheels: install them on the host, and load the result.

BuildKit must wait for the layer below, and may walk the whole image to find what a step changed. This does neither.
Wherever the result could differ from the Dockerfile's, or anything goes wrong, the Dockerfile is used.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from dlc_matrix.catalog.tables import split_version
from dlc_matrix.engines.base import ContainerEngine
from dlc_matrix.engines.model import LABEL, LayerRequest
from dlc_matrix.errors import CellError
from dlc_matrix.host.architecture import host_architecture
from dlc_matrix.host.disk import has_room
from dlc_matrix.host.network import Network
from dlc_matrix.host.presence import this_run
from dlc_matrix.images.inspection import shell_output
from dlc_matrix.images.layers import Layer
from dlc_matrix.images.pythons import host_glibc, host_python
from dlc_matrix.images.staging import compile_bytecode, install_wheels
from dlc_matrix.locking.conda import PREFIX
from dlc_matrix.locking.model import Target
from dlc_matrix.util.concurrency import Cancellation, Once
from dlc_matrix.util.files import cache_directory
from dlc_matrix.util.text import first_line

# All of a cell's layers may be on the disk twice at once, as may another cell's, and `has_room` estimates low.
_ROOM = 6
# Prints the glibc, if a layer would neither mix with the image's own packages nor change its /opt.
_PLAIN_BASE = (
    f"[ ! -e {PREFIX} ] && [ ! -L {PREFIX} ] && "
    '{ [ ! -e /opt ] || [ "$(stat -c %A%u%g /opt)" = drwxr-xr-x00 ]; } && getconf GNU_LIBC_VERSION'
)


class LayerBelow:
    """The image that a layer is built on, which may itself still be building."""

    def __init__(self, future: Future[str]) -> None:
        self._future = future
        self.waited = 0.0

    def result(self) -> str:
        started = time.monotonic()
        tag = self._future.result()
        self.waited += time.monotonic() - started
        return tag

    def on_failure(self, callback: Callable[[], None]) -> None:
        self._future.add_done_callback(lambda done: callback() if done.exception() else None)


class Assembler:
    def __init__(self, engine: ContainerEngine, cancellation: Cancellation) -> None:
        self._engine = engine
        self._cancellation = cancellation
        self._glibcs: Once[tuple[int, ...]] = Once()

    def suits(self, layers: list[Layer], own_base: str | None) -> bool:
        """For the layers that a cell lacks. The bases that the harness chooses are known to do."""
        engine, targets = self._engine, [layer.wheels_for for layer in layers if layer.wheels_for]
        folders = (cache_directory("sessions"), engine.info.storage_directory)
        return bool(
            targets
            and sys.platform == "linux"
            and host_glibc()
            and engine.info.is_local
            and engine.info.architecture == host_architecture()
            and engine.info.can_add_layers
            and all(has_room(folder, [layer.kind for layer in layers] * _ROOM) for folder in folders)
            and (own_base is None or self._glibc_if_plain(own_base) >= split_version(targets[0].glibc))
        )

    def assemble(
        self, layer: Layer, target: Target, below: LayerBelow, tag: str, network: Network, log: Callable[[str], None]
    ) -> bool:
        """Whether it worked. `below` gives the image to build on, and its failure stops this."""
        stop, last = Cancellation(), time.monotonic()
        below.on_failure(stop.request)

        def done(what: str) -> None:
            nonlocal last
            log(f"{layer.title}: {what} in {time.monotonic() - last:.1f} s")
            last = time.monotonic()

        def parent() -> str:
            done("sent to the engine")
            name = below.result()
            done("got the layer below")
            return name

        try:
            with (
                self._cancellation.stopping(stop.request),
                tempfile.TemporaryDirectory(prefix=this_run().prefix, dir=cache_directory("sessions")) as scratch,
            ):
                python, root = host_python(target, network, stop), Path(scratch, "root")
                install_wheels(layer, target, python, root, network, stop)
                done("installed on the host")
                compile_bytecode(python, root, stop)
                done("compiled")
                request = LayerRequest(root, tag, {f"{LABEL}.layer": layer.kind}, f"uv pip install  # {layer.title}")
                self._engine.add_layer(request, parent, stop)
                done("stored")
        except (CellError, OSError) as problem:
            below.result()
            self._cancellation.check()
            log(f"{layer.title}: using the Dockerfile, since on the host {first_line(str(problem))}")
            return False
        return True

    def _glibc_if_plain(self, base: str) -> tuple[int, ...]:
        def look() -> tuple[int, ...]:
            try:
                said, _ = shell_output(self._engine, base, base, [_PLAIN_BASE], self._cancellation)
            except CellError:
                return ()
            return split_version(said.split()[1]) if said.startswith("glibc ") else ()

        return self._glibcs.get(base, look)

"""A quicker way to a layer of wheels: install them on the host, and load the result.

BuildKit must wait for the layer below, and may walk the whole image to find what a step changed. This does neither.
Wherever the result could differ from the Dockerfile's, or anything goes wrong, the Dockerfile is used.
"""

import base64
import hashlib
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from dlc_matrix.catalog.tables import split_version
from dlc_matrix.engines.base import ContainerEngine
from dlc_matrix.engines.model import LABEL, LayerRequest
from dlc_matrix.errors import BuildError, CellError
from dlc_matrix.host.architecture import host_architecture
from dlc_matrix.host.disk import has_disk_space
from dlc_matrix.host.locks import this_run
from dlc_matrix.host.network import Network, mask_logins
from dlc_matrix.images.inspection import run_shell_script
from dlc_matrix.images.layer_build import index_variables, make_build_error
from dlc_matrix.images.layers import Layer
from dlc_matrix.images.pythons import host_glibc, install_host_python
from dlc_matrix.locking.conda import PREFIX
from dlc_matrix.locking.model import Target
from dlc_matrix.locking.uv import find_uv, get_uv_platform
from dlc_matrix.util.concurrency import Cancellation, Once
from dlc_matrix.util.files import cache_directory
from dlc_matrix.util.processes import run_process
from dlc_matrix.util.text import first_line

# All of a cell's layers may be on the disk twice at once, as may another cell's, and `has_room` estimates low.
_ROOM = 6
# Prints the glibc, if a layer would neither mix with the image's own packages nor change its /opt.
_PLAIN_BASE = (
    f"[ ! -e {PREFIX} ] && [ ! -L {PREFIX} ] && "
    '{ [ ! -e /opt ] || [ "$(stat -c %A%u%g /opt)" = drwxr-xr-x00 ]; } && getconf GNU_LIBC_VERSION'
)
_SITE = "lib/python3*/site-packages"
_UNCOMPILED = re.compile(r"(.*/)?tests|(.*/)?transformers/models/(?!auto).*")
# uv writes the second form for a path that is long or has a space.
_SHEBANG = re.compile(rb"\A#!(/bin/sh\n'''exec' .*\n' '''|\S+)")


class PendingParent:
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
            and all(has_disk_space(folder, [layer.kind for layer in layers] * _ROOM) for folder in folders)
            and (own_base is None or self._glibc_if_plain(own_base) >= split_version(targets[0].glibc))
        )

    def assemble(
        self, layer: Layer, target: Target, below: PendingParent, tag: str, network: Network, log: Callable[[str], None]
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
                python, root = install_host_python(target, network, stop), Path(scratch, "root")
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
                said, _ = run_shell_script(self._engine, base, base, [_PLAIN_BASE], self._cancellation)
            except CellError:
                return ()
            return split_version(said.split()[1]) if said.startswith("glibc ") else ()

        return self._glibcs.get(base, look)


def install_wheels(
    layer: Layer, target: Target, python: Path, root: Path, network: Network, cancellation: Cancellation
) -> None:
    """`root` stands for the image's /, and its parent is for scratch."""
    prefix, cache, requirements = _prefix(root), root.with_name("cache"), root.with_name("requirements.txt")
    requirements.write_text(layer.files["requirements.txt"], encoding="utf-8")
    command = [find_uv(), "pip", "install", "--no-config", "--no-deps", "--no-build", "--require-hashes"]
    command += [f"--python={python}", f"--python-platform={get_uv_platform(target)}", f"--prefix={prefix}"]
    command += [f"--cache-dir={cache}", "--color=never", "--index-strategy=unsafe-best-match", "-r", requirements.name]
    environment = {**network.host_environment(), **index_variables(layer, network)}
    finished = run_process(command, cancellation, env=environment, cwd=root.parent)
    if finished.code:
        raise make_build_error(layer, mask_logins(finished.output))
    shutil.rmtree(cache, ignore_errors=True)
    (prefix / ".lock").unlink(missing_ok=True)
    _require_no_clash(prefix, python.parents[1])
    _relocate_scripts(prefix, python)


def compile_bytecode(python: Path, root: Path, cancellation: Cancellation) -> None:
    """By relative paths, so that none of this machine's is stored. Python puts them right as it imports."""
    site = next(_prefix(root).glob(_SITE), root)  # a layer may be empty
    sources, workers = list(_sources(site)), min(8, os.cpu_count() or 1)

    def compile_share(number: int) -> None:
        listing = root.with_name(f"sources-{number}.txt")
        listing.write_bytes(b"".join(os.fsencode(source) + b"\n" for source in sources[number::workers]))
        # Its status says nothing: packages hold files that are not meant to compile.
        command = [str(python), "-I", "-m", "compileall", "-qq", "-i", str(listing)]
        run_process(command, cancellation, env={"LC_ALL": "C.UTF-8"}, cwd=site)

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(compile_share, range(min(workers, len(sources)))))


def _prefix(root: Path) -> Path:
    return root / PREFIX.lstrip("/")


def _sources(site: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(site):
        inside = os.path.relpath(folder, site)
        folders[:] = [name for name in folders if not _UNCOMPILED.fullmatch(f"{inside}/{name}")]
        yield from (f"{inside}/{name}" for name in files if name.endswith(".py"))


def _require_no_clash(prefix: Path, python_home: Path) -> None:
    """A layer only adds files, where uv in the image would also remove some, or follow a link."""

    def distributions(top: Path) -> set[str]:
        return {path.name.partition("-")[0].lower() for path in top.glob(f"{_SITE}/*-info")}

    clashes = distributions(prefix) & distributions(python_home)
    for folder, folders, _ in os.walk(prefix):
        inside = Path(folder).relative_to(prefix)
        folders[:] = [name for name in folders if name != "site-packages"]
        # uv puts a wheel's C headers under include/site only with a prefix.
        if (python_home / inside).is_symlink() or inside == Path("include/site"):
            clashes.add(str(inside))
    if clashes:
        raise BuildError("build-failed", f"{', '.join(sorted(clashes))} can only be installed in the image")


def _relocate_scripts(prefix: Path, python: Path) -> None:
    changes = {}
    for script in filter(Path.is_file, prefix.glob("bin/*")):
        before = script.read_bytes()
        if (found := _SHEBANG.match(before)) and (found[1].startswith(b"/bin/sh\n") or bytes(python) in found[1]):
            after = f"#!{PREFIX}/bin/python".encode() + before[found.end() :]
            script.write_bytes(after)
            changes[_recorded(before)] = _recorded(after)
    for record in prefix.glob(f"{_SITE}/*.dist-info/RECORD"):
        record.write_bytes(re.sub(rb"sha256=.+,\d+", lambda old: changes.get(old[0], old[0]), record.read_bytes()))


def _recorded(content: bytes) -> bytes:
    return b"sha256=%b,%d" % (base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"="), len(content))

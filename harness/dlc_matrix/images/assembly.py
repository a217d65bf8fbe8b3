"""A faster way to build a layer of wheels: install them on the host, and add the result to the image.

A Dockerfile build must wait for the parent layer, and may scan the whole image to find what a step changed. Assembly
does neither, and runs no code from the wheels. The Dockerfile is used instead whenever the result could differ or
anything fails.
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
from dlc_matrix.engines.base import ContainerEngine, Log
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
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation, Once
from dlc_matrix.util.files import cache_directory
from dlc_matrix.util.processes import run_process
from dlc_matrix.util.text import first_line

# The layers of this cell and of another may each be on disk twice at once, and `has_disk_space` estimates low.
_DISK_SPACE_FACTOR = 6
# Prints the glibc version, but only if a new layer would neither mix with the base's packages nor change its /opt.
_CHECK_BASE_SCRIPT = (
    f"[ ! -e {PREFIX} ] && [ ! -L {PREFIX} ] && "
    '{ [ ! -e /opt ] || [ "$(stat -c %A%u%g /opt)" = drwxr-xr-x00 ]; } && getconf GNU_LIBC_VERSION'
)
_SITE_PACKAGES = "lib/python3*/site-packages"
# Directories that are rarely imported, and so are not worth compiling. packages.Dockerfile skips the same ones.
_UNCOMPILED = re.compile(r"(.*/)?tests|(.*/)?transformers/models/(?!auto).*")
# uv writes a /bin/sh wrapper instead of a plain shebang if the path is long or contains a space.
_SHEBANG = re.compile(rb"\A#!(/bin/sh\n'''exec' .*\n' '''|\S+)")


class PendingParent:
    """The image that a layer is built on, which may itself still be building."""

    def __init__(self, future: Future[str]) -> None:
        self._future = future
        self.waited = 0.0

    def result(self) -> str:
        """Wait for the image and return its tag. The time spent is added to `waited`."""
        started = time.monotonic()
        tag = self._future.result()
        self.waited += time.monotonic() - started
        return tag

    def on_failure(self, callback: Callable[[], None]) -> None:
        def call_if_failed(future: Future[str]) -> None:
            if future.exception():
                callback()

        self._future.add_done_callback(call_if_failed)


class Assembler:
    def __init__(self, engine: ContainerEngine, cancellation: Cancellation) -> None:
        self._engine = engine
        self._cancellation = cancellation
        self._glibcs: Once[tuple[int, ...]] = Once()

    def can_assemble(self, layers: list[Layer], user_base: str | None) -> bool:
        """Return whether these layers can be assembled here. Only a base that the user chose needs to be checked."""
        engine, targets = self._engine, [layer.wheels_for for layer in layers if layer.wheels_for]
        directories = (cache_directory("sessions"), engine.info.storage_directory)
        return bool(
            targets
            and sys.platform == "linux"
            and host_glibc()
            and engine.info.is_local
            and engine.info.architecture == host_architecture()
            and engine.info.can_add_layers
            and all(
                has_disk_space(directory, [layer.kind for layer in layers] * _DISK_SPACE_FACTOR)
                for directory in directories
            )
            and (user_base is None or self._probe_base_glibc(user_base) >= split_version(targets[0].glibc))
        )

    def assemble(
        self, layer: Layer, target: Target, parent: PendingParent, tag: str, network: Network, log: Log
    ) -> bool:
        """Try to create the image `tag`, and return whether that worked. Stop early if the parent fails to build."""
        stop, last = Cancellation(), time.monotonic()
        parent.on_failure(stop.request)

        def log_stage(stage: str) -> None:
            nonlocal last
            log(f"{layer.title}: {stage} in {time.monotonic() - last:.1f} s")
            last = time.monotonic()

        def wait_for_parent() -> str:
            log_stage("sent to the engine")
            name = parent.result()
            log_stage("got the parent layer")
            return name

        try:
            with (
                self._cancellation.stopping(stop.request),
                tempfile.TemporaryDirectory(prefix=this_run().prefix, dir=cache_directory("sessions")) as scratch,
            ):
                python, root = install_host_python(target, network, stop), Path(scratch, "root")
                install_wheels(layer, target, python, root, network, stop)
                log_stage("installed on the host")
                compile_bytecode(python, root, stop)
                log_stage("compiled")
                request = LayerRequest(root, tag, {f"{LABEL}.layer": layer.kind}, f"uv pip install  # {layer.title}")
                self._engine.add_layer(request, wait_for_parent, stop)
                log_stage("stored")
        except (CellError, OSError) as error:
            parent.result()
            self._cancellation.check()
            log(f"{layer.title}: using the Dockerfile, as installing on the host failed: {first_line(str(error))}")
            return False
        return True

    def _probe_base_glibc(self, base: str) -> tuple[int, ...]:
        """Return the glibc version of the base, or an empty tuple if layers cannot be assembled on it."""

        def probe() -> tuple[int, ...]:
            try:
                output, _ = run_shell_script(self._engine, base, base, [_CHECK_BASE_SCRIPT], self._cancellation)
            except CellError:
                return ()
            return split_version(output.split()[1]) if output.startswith("glibc ") else ()

        return self._glibcs.get(base, probe)


def install_wheels(
    layer: Layer, target: Target, python: Path, root: Path, network: Network, cancellation: Cancellation
) -> None:
    """Install the layer as packages.Dockerfile does. `root` stands for /, and its parent holds temporary files."""
    prefix, cache, requirements = _prefix(root), root.with_name("cache"), root.with_name("requirements.txt")
    requirements.write_text(layer.files["requirements.txt"], encoding="utf-8")
    command = [find_uv(), "pip", "install", "--no-config", "--no-deps", "--no-build", "--require-hashes"]
    command += [f"--python={python}", f"--python-platform={get_uv_platform(target)}", f"--prefix={prefix}"]
    command += [f"--cache-dir={cache}", "--color=never", "--index-strategy=unsafe-best-match", "-r", requirements.name]
    environment = {**network.host_environment(), **index_variables(layer, network)}
    result = run_process(command, cancellation, env=environment, cwd=root.parent)
    if result.code:
        raise make_build_error(layer, mask_logins(result.output))
    shutil.rmtree(cache, ignore_errors=True)
    (prefix / ".lock").unlink(missing_ok=True)
    _require_no_conflicts(prefix, python.parents[1])
    _relocate_scripts(prefix, python)


def compile_bytecode(python: Path, root: Path, cancellation: Cancellation) -> None:
    """Compile with relative paths, so that no path of this machine is stored. Python corrects them on import."""
    site = next(_prefix(root).glob(_SITE_PACKAGES), root)  # The layer may be empty.
    sources, workers = list(_list_sources(site)), min(8, os.cpu_count() or 1)

    def compile_batch(number: int) -> None:
        listing = root.with_name(f"sources-{number}.txt")
        listing.write_bytes(b"".join(os.fsencode(source) + b"\n" for source in sources[number::workers]))
        # The exit code is ignored, because some packages contain files that are not meant to compile.
        command = [str(python), "-I", "-m", "compileall", "-qq", "-i", str(listing)]
        run_process(command, cancellation, env={"LC_ALL": "C.UTF-8"}, cwd=site)

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(compile_batch, range(min(workers, len(sources)))))


def _prefix(root: Path) -> Path:
    return root / PREFIX.lstrip("/")


def _list_sources(site: Path) -> Iterator[str]:
    for directory, subdirectories, files in os.walk(site):
        relative = os.path.relpath(directory, site)
        subdirectories[:] = [name for name in subdirectories if not _UNCOMPILED.fullmatch(f"{relative}/{name}")]
        yield from (f"{relative}/{name}" for name in files if name.endswith(".py"))


def _require_no_conflicts(prefix: Path, python_home: Path) -> None:
    """Raise BuildError if uv would remove files or follow a link in the image, which an added layer cannot do."""

    def list_distributions(top: Path) -> set[str]:
        return {path.name.partition("-")[0].lower() for path in top.glob(f"{_SITE_PACKAGES}/*-info")}

    conflicts = list_distributions(prefix) & list_distributions(python_home)
    for directory, subdirectories, _ in os.walk(prefix):
        relative = Path(directory).relative_to(prefix)
        subdirectories[:] = [name for name in subdirectories if name != "site-packages"]
        # With --prefix, uv puts a wheel's C headers in include/site, which is not where they go in the image.
        if (python_home / relative).is_symlink() or relative == Path("include/site"):
            conflicts.add(str(relative))
    if conflicts:
        raise BuildError(ReasonCode.BUILD_FAILED, f"{', '.join(sorted(conflicts))} can only be installed in the image")


def _relocate_scripts(prefix: Path, python: Path) -> None:
    """Point the installed scripts at the image's Python, and update their hashes in the RECORD files."""
    changes = {}
    for script in filter(Path.is_file, prefix.glob("bin/*")):
        before = script.read_bytes()
        if (found := _SHEBANG.match(before)) and (found[1].startswith(b"/bin/sh\n") or bytes(python) in found[1]):
            after = f"#!{PREFIX}/bin/python".encode() + before[found.end() :]
            script.write_bytes(after)
            changes[_format_record_entry(before)] = _format_record_entry(after)
    for record in prefix.glob(f"{_SITE_PACKAGES}/*.dist-info/RECORD"):
        record.write_bytes(re.sub(rb"sha256=.+,\d+", lambda old: changes.get(old[0], old[0]), record.read_bytes()))


def _format_record_entry(content: bytes) -> bytes:
    return b"sha256=%b,%d" % (base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"="), len(content))

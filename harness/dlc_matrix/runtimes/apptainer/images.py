"""Converts cells' images for Apptainer, once each, from the local engine or from the matrix's `registry`."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from dlc_matrix.engines.base import Log
from dlc_matrix.engines.credentials import load_login
from dlc_matrix.errors import HostError
from dlc_matrix.host.architecture import host_architecture, require_architecture
from dlc_matrix.host.locks import cache_lock, this_run
from dlc_matrix.host.network import UNREACHABLE, mask_logins
from dlc_matrix.images.builder import Step
from dlc_matrix.images.image import Image
from dlc_matrix.images.publishing import (
    PublishedImageFinder,
    describe_locked_image,
    is_determined_by_lock,
    pull_reference,
)
from dlc_matrix.images.registry import LOOPBACK
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.apptainer import program
from dlc_matrix.runtimes.apptainer.layout import write_layout
from dlc_matrix.runtimes.context import RunContext
from dlc_matrix.runtimes.docker import DockerRuntime
from dlc_matrix.runtimes.launching import build_launch_environment, remove_tree
from dlc_matrix.util.concurrency import Once, with_retries
from dlc_matrix.util.files import cache_directory, write_atomically
from dlc_matrix.util.processes import run_process
from dlc_matrix.util.text import digest

# The names of converted images. One without the suffix is a sandbox directory.
CONVERTED = re.compile(r"[a-z0-9]+-[0-9a-f]{16,64}-(x86_64|aarch64)(\.sif)?")
# The directories of batch jobs are below the images, and each has a link to what it runs in.
JOBS, HOLDING_LINK = "jobs", "environment"
_OTHER_DIRECTORIES = "directories"


def get_default_directory() -> Path:
    return cache_directory("apptainer")


def get_directory(cell: Cell, root: Path) -> Path:
    """Return the directory of the converted images."""
    named = cell.settings.slurm.images
    # Unlike this function, Path.expanduser raises for an unknown user. Links are kept, as a node may need them.
    return (root / os.path.expanduser(named)).absolute() if named else get_default_directory()  # noqa: PTH111


def create_directory(cell: Cell, root: Path) -> Path:
    """Create the directory of the converted images, and remember it for `clean`, which reads no matrix."""
    directory = get_directory(cell, root)
    try:
        if not directory.is_dir():
            write_atomically(directory / ".gitignore", "*\n")  # it may be inside the code under test
    except OSError as error:
        message = f"cannot create {directory} ({error.strerror}); set slurm.images to a directory that you can write to"
        raise HostError(ReasonCode.NO_DISK, message) from None
    write_atomically(get_default_directory() / _OTHER_DIRECTORIES / digest(str(directory)), os.fsencode(directory))
    return directory


def list_directories() -> list[Path]:
    records = sorted((get_default_directory() / _OTHER_DIRECTORIES).glob("[!.]*"))
    return list(dict.fromkeys([get_default_directory(), *(Path(os.fsdecode(path.read_bytes())) for path in records)]))


def get_own_directory(images: Path) -> Path:
    """Return where this user's jobs, environments and caches are. A team may share `images`."""
    return images / f"dlc-matrix-{os.getuid()}"


def list_held(directory: Path) -> set[Path]:
    """Return the images and environments that batch jobs use. Such a job may outlive the run that submitted it."""
    held = set()
    for job in get_own_directory(directory).glob(f"{JOBS}/*"):
        with contextlib.suppress(OSError):
            held.add((job / HOLDING_LINK).readlink())
    return held


def find_converted(image: Image, directory: Path) -> Path:
    """Return the image's sandbox directory if it has one, and otherwise its file, which need not exist.

    The name is the hash in the image's tag or id, so it changes whenever the content does.
    """
    name = image.tag.partition(":")[2] if image.layers else image.tag.replace(":", "-")
    sandbox = directory / f"{name}-{image.locked.target.platform}"
    return sandbox if sandbox.is_dir() else directory / f"{sandbox.name}.sif"


class ImageConverter:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._docker = DockerRuntime(context)
        self._converted: Once[None] = Once()

    def has_engine(self) -> bool:
        try:
            return self._docker.engine.info.architecture == host_architecture()
        except HostError:
            return False

    def prepare(self, locked: LockedCell, step: Step) -> Image:
        """Return the cell's image, after making sure that it exists in a form that Apptainer can run."""
        program.require_apptainer()
        require_architecture(locked.cell, host_architecture())
        directory = create_directory(locked.cell, self._context.root)
        image, export = self._find(locked, directory, step)
        image.require_spec()
        path = find_converted(image, directory)
        this_run().uses(str(path), str(path).removesuffix(".sif"))
        self._converted.get(path, partial(self._convert, image, directory, export, step))
        return image

    def publish(self, image: Image, step: Step) -> None:
        if image.layers and self.has_engine():
            self._docker.publish(image, step)

    def publish_metadata(self, image: Image) -> None:
        if image.metadata and self.has_engine():
            self._docker.publish_metadata(image)

    def _find(self, locked: LockedCell, directory: Path, step: Step) -> tuple[Image, Callable[[Image, Path], str]]:
        """Return the image, and a function that gives Apptainer's name for its source."""
        if is_determined_by_lock(locked) and find_converted(describe_locked_image(locked), directory).exists():
            return describe_locked_image(locked), self._name_in_registry
        if self.has_engine():
            return self._docker.prepare(locked, step), self._save_from_engine
        if locked.cell.settings.registry:
            return PublishedImageFinder(locked, self._context.network()).find_image(), self._name_in_registry
        raise HostError(
            ReasonCode.NO_IMAGE,
            "there is no container engine to build the image, and no registry to pull it from; "
            "set registry, and run `dlc-matrix build` on a machine with Docker",
        )

    def _name_in_registry(self, image: Image, scratch: Path) -> str:
        return f"docker://{pull_reference(image)}"

    def _save_from_engine(self, image: Image, scratch: Path) -> str:
        def read_archive() -> Iterator[bytes]:
            for chunk in self._docker.engine.save_image(image.tag):
                self._context.cancellation.check()
                yield chunk

        write_layout(read_archive(), scratch / "layout")
        return "oci:layout"  # relative, because a colon in the path would start a tag

    def _convert(self, image: Image, directory: Path, export: Callable[[Image, Path], str], step: Step) -> None:
        with cache_lock(str(find_converted(image, directory)).removesuffix(".sif")):
            path = find_converted(image, directory)
            sandbox = directory / path.name.removesuffix(".sif")
            if path.is_dir() or (path.exists() and program.may_mount_files()):
                return
            with step("Apptainer image") as log, _open_scratch(directory) as scratch:
                source = str(path) if path.exists() else export(image, scratch)
                if program.may_mount_files():
                    self._build(source, scratch / "image.sif", log, _choose_compression())
                    if program.can_mount(scratch / "image.sif"):
                        (scratch / "image.sif").rename(path)
                        return
                    source = "image.sif"
                log("Apptainer cannot mount a file here, so the image becomes a directory")
                self._build(source, scratch / "sandbox", log, ["--sandbox", "--fix-perms"])
                try:
                    (scratch / "sandbox").rename(sandbox)
                except OSError:
                    if not sandbox.is_dir():  # otherwise, a run that does not share our locks was faster
                        raise

    def _build(self, source: str, target: Path, log: Log, options: list[str]) -> None:
        network = self._context.network()
        environment = {**build_launch_environment(), **network.proxies}
        environment |= {name: os.environ[name] for name in ("TMPDIR", "APPTAINER_TMPDIR") if name in os.environ}
        if network.certificates:
            environment["SSL_CERT_FILE"] = str(network.certificates)
        if from_registry := source.startswith("docker://"):
            host = source.split("/")[2]
            if login := load_login(host).basic:
                environment["APPTAINER_DOCKER_USERNAME"], environment["APPTAINER_DOCKER_PASSWORD"] = login
            # Like Docker, allow plain HTTP only for a registry on this machine.
            options = [*options, "--no-https"] if LOOPBACK.fullmatch(host) else options
        # Apptainer's cache would keep a second copy of every layer in the home directory.
        command = [program.find_apptainer(), "build", "--force", "--disable-cache", *options, str(target), source]

        def build() -> None:
            result = run_process(command, self._context.cancellation, env=environment, cwd=target.parent, on_line=log)
            if result.code:
                raise _make_build_error(mask_logins(result.output), from_registry=from_registry)

        with_retries(build, self._context.cancellation, log)


@contextlib.contextmanager
def _open_scratch(directory: Path) -> Iterator[Path]:
    """The scratch directory is beside the images, so that a finished one appears there in one step."""
    scratch = Path(tempfile.mkdtemp(prefix=this_run().prefix, dir=directory))
    try:
        yield scratch
    finally:
        remove_tree(scratch)


def _choose_compression() -> list[str]:
    """The default level takes several times as long, for a file that is about a tenth smaller."""
    supported = "--mksquashfs-args" in program.ask("build", "--help").stdout
    return ["--mksquashfs-args", "-comp gzip -Xcompression-level 1"] if supported else []


def _make_build_error(output: str, *, from_registry: bool) -> HostError:
    detail = "\n".join(output.strip().splitlines()[-8:])
    if re.search("no space left|quota exceeded", output, re.I):
        fix = "free some space, or set APPTAINER_TMPDIR to a larger disk"
        return HostError(ReasonCode.NO_DISK, f"the disk filled up while the image was converted; {fix}\n{detail}")
    if missing := re.search(r'"([\w-]+)": executable file not found', output):
        fix = "put all of Apptainer's programs on PATH, as its module or conda environment does"
        return HostError(ReasonCode.ENGINE_ERROR, f"Apptainer cannot find {missing[1]}; {fix}\n{detail}")
    if from_registry and (UNREACHABLE.search(output) or re.search("unauthorized|denied|manifest", output, re.I)):
        fix = "check the network, and give this machine the config.json that `docker login` writes"
        return HostError(ReasonCode.NO_REGISTRY, f"Apptainer could not pull the image; {fix}\n{detail}")
    return HostError(
        ReasonCode.ENGINE_ERROR, f"Apptainer could not convert the image; check its installation\n{detail}"
    )

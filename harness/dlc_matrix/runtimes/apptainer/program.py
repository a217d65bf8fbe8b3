"""Builds Apptainer's command lines, and finds out what the installed Apptainer can do."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from dlc_matrix.engines.model import Mount
from dlc_matrix.errors import HostError
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.base import Job
from dlc_matrix.runtimes.container import CONTAINER_PATHS, resolve_host_mounts
from dlc_matrix.runtimes.launching import Launch, build_launch_environment
from dlc_matrix.util.text import format_csv

# The container gets no directory, variable or process of the host. Its /tmp is in APPTAINER_WORKDIR.
_ISOLATION = ("--containall", "--no-home", "--no-mount", "hostfs,cwd", "--no-eval", "--no-umask")


def is_installed() -> bool:
    return bool(shutil.which("apptainer"))


def require_apptainer() -> None:
    if not is_installed():
        raise HostError(ReasonCode.NO_ENGINE, "there is no apptainer on PATH; load its module, or install it")


def find_apptainer() -> str:
    """A node does not load the module that put Apptainer on PATH, so the path is absolute if it is known."""
    return str(Path(program).absolute()) if (program := shutil.which("apptainer")) else "apptainer"


def ask(*arguments: str) -> "subprocess.CompletedProcess[str]":
    """Run a short command."""
    command = [find_apptainer(), *arguments]
    try:
        return subprocess.run(
            command,
            env=build_launch_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=300,
            check=False,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(ReasonCode.NO_ENGINE, f"{command[0]} does not run ({error}); install it again") from None


def is_setuid() -> bool:
    return bool(re.search(r"^APPTAINER_SUID_INSTALL=1$", ask("buildcfg").stdout, re.M))


def may_mount_files() -> bool:
    """Tell whether a SIF file has a chance of being mounted. Without setuid, that takes FUSE."""
    return os.access("/dev/fuse", os.R_OK | os.W_OK) or is_setuid()


def can_mount(image: Path) -> bool:
    """Apptainer unpacks a file that it cannot mount, at every start, or else it fails."""
    finished = ask("exec", *_ISOLATION, str(image), "true")
    return not finished.returncode and "temporary sandbox" not in finished.stderr


def describe_launch(job: Job, image: Path, directory: Path, caches: Path, *more: Mount, gpus: bool) -> Launch:
    """Return how to start the cell whose files are in `directory`."""
    mounts = [
        Mount("bind", str(directory), CONTAINER_PATHS.top),
        Mount("bind", str(caches), str(CONTAINER_PATHS.caches)),
        *more,
        *resolve_host_mounts(job.cell, job.root),
    ]
    wrapper = [find_apptainer(), "--quiet", "exec", *_ISOLATION, "--pwd", CONTAINER_PATHS.top]
    # A site may have set "always use nv".
    wrapper.append("--nv" if gpus else "--no-nv")
    for mount in mounts:
        fields = ["type=bind", f"src={mount.source}", f"dst={mount.target}", *(["ro"] if mount.read_only else [])]
        wrapper += ["--mount", format_csv(fields)]
    return Launch(directory, CONTAINER_PATHS, job.image.python, [*wrapper, str(image)])


def create_mount_points(job: Job, directory: Path, caches: Path, *more: Mount) -> None:
    """Apptainer creates a missing target in the image, but not one that is inside another mount."""
    for mount in (*more, *resolve_host_mounts(job.cell, job.root)):
        target = Path(os.path.normpath(mount.target))
        for inside, outside in ((CONTAINER_PATHS.top, directory), (str(CONTAINER_PATHS.caches), caches)):
            if target.is_relative_to(inside) and not (path := outside / target.relative_to(inside)).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                if Path(mount.source).is_dir():
                    path.mkdir(exist_ok=True)
                else:
                    path.touch()

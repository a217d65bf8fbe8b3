"""Starts a container engine in namespaces of its own, where it cannot disturb the machine's engine or network."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from dlc_matrix.host.architecture import host_architecture
from dlc_matrix.host.locks import cache_lock
from dlc_matrix.host.network import read_apt_options
from dlc_matrix.images.bases import bootstrap_tag_for
from dlc_matrix.util.files import cache_directory
from dlc_matrix.util.text import digest

T = TypeVar("T")

HERE = Path(__file__).resolve().parent
_COMMON = "ca-certificates catatonit iproute2 iptables mount netavark podman procps runc tini"
_DOCKER = "containerd dnsmasq-base docker-buildx docker-cli docker.io liblxc-common nftables rootlesskit uidmap"
# The Debian release that each engine comes from, and the packages of that root. Long-term releases of Debian and
# Ubuntu still have Podman 4.
_CURRENT = ("forky", f"{_COMMON} {_DOCKER}")
ROOTS = {
    "docker-overlay2": _CURRENT,
    "docker-containerd": _CURRENT,
    "docker-rootless": _CURRENT,
    "podman": _CURRENT,
    "podman-rootless": _CURRENT,
    "podman-4": ("bookworm", _COMMON),
}
# Hides the machine's own engine, points name resolution at slirp4netns, and shows the bed's CDI devices.
ISOLATE = """
mount -t tmpfs tmpfs /run
target=$(readlink -m /etc/resolv.conf)
[ -e "$target" ] || install -D /dev/null "$target"
mount --bind "$0/resolv.conf" "$target"
[ ! -d "$0/upper/etc/cdi" ] || cp -r "$0/upper/etc/cdi" /run/
exec "$@"
"""


class BedError(Exception):
    """The engine did not start."""


@dataclass(frozen=True)
class Bed:
    name: str
    pid: int
    data: Path

    @property
    def program(self) -> str:
        return self.name.partition("-")[0]

    @property
    def environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("DOCKER_", "CONTAINER"))}
        variables = {"PATH": f"{self.data / 'bin'}{os.pathsep}{os.environ['PATH']}", "TEST_ENGINE": self.name}
        if self.program == "docker":
            variables["DOCKER_HOST"] = f"unix://{self.data}/engine/docker.sock"
        elif self.name == "podman-rootless":
            variables["CONTAINER_HOST"] = f"unix://{self.data}/engine/podman.sock"
        return inherited | variables | {"PODMAN_IGNORE_CGROUPSV1_WARNING": "1"}

    def wrap(self, command: list[str]) -> list[str]:
        """Return a command line that runs `command` on this machine's files, but on the bed's network."""
        isolate = ["unshare", "--mount", "sh", "-ec", ISOLATE, str(self.data)]
        return ["nsenter", f"--target={self.pid}", "--net", *isolate, *command]

    def call_client(self, *arguments: str) -> "subprocess.CompletedProcess[str]":
        command = [str(self.data / "bin" / self.program), *arguments]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True, check=False)


def check_user_namespaces() -> str | None:
    """Return the error if an ordinary user cannot create a user namespace."""
    command = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "unshare", "--map-root-user", "true"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    return finished.stderr.strip() if finished.returncode else None


def bootstrap(name: str, suite: str, *options: str) -> Path:
    """Return a cached Debian root, which is a tar archive if `name` ends in .tar."""
    target = cache_directory("engines") / f"{digest(suite, options)}-{name}"
    with cache_lock(str(target)):
        if not target.exists():
            print(f"installing Debian {suite} into {target}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                partial, apt = Path(scratch, name), [f"--aptopt={option}" for option in read_apt_options()]
                subprocess.run(["mmdebstrap", "--quiet", "--variant=apt", *apt, *options, suite, partial], check=True)
                partial.rename(target)
    return target


@contextlib.contextmanager
def start(name: str) -> Iterator[Bed]:
    """Start the engine with one base image. On leaving, stop it and delete all that it stored."""
    suite, packages = ROOTS[name]
    root = bootstrap("root", suite, f"--include={packages.replace(' ', ',')}")
    base = bootstrap("base.tar", "bookworm")
    with contextlib.ExitStack() as stack:
        # The path is short because it holds sockets, and is not under /tmp, which is often in memory.
        data = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dlc-matrix-bed-", dir="/var/tmp")))
        data.chmod(0o755)
        stack.callback(_remove_new_cgroups, data.name, _list_cgroups(data.name))
        (data / "resolv.conf").write_text("nameserver 10.0.2.3\n")
        log = stack.enter_context((data / "log.txt").open("w"))

        def spawn(*command: object) -> "subprocess.Popen[bytes]":
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            # The kernel ends the process if this one dies, and with it everything in the bed's namespaces.
            argv = ["setpriv", "--pdeathsig=KILL", *map(str, command)]
            process = subprocess.Popen(argv, start_new_session=True, **streams)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        def wait_for(condition: Callable[[], T]) -> T:
            deadline = time.monotonic() + 120
            while not (found := condition()):
                if first.poll() is not None or time.monotonic() > deadline:
                    raise BedError("\n".join((data / "log.txt").read_text().splitlines()[-8:]))
                time.sleep(0.2)
            return found

        shared = [tempfile.gettempdir(), cache_directory(".").resolve(), HERE.parents[1]]
        namespaces = ["unshare", "--net", "--mount", "--pid", "--uts", "--fork", "--kill-child"]
        first = spawn(*namespaces, "bash", HERE / "bed.sh", name, root, data, data.name, *shared)
        bed = Bed(name, wait_for(lambda: list_children(first.pid))[0], data)
        stack.callback(_stop, bed, first)
        wait_for(lambda: _read_process_file(bed.pid, "comm") == "tini")
        spawn("slirp4netns", "--configure", "--disable-host-loopback", "--mtu=65520", bed.pid, "tap0")
        wait_for(lambda: "tap0" in _read_process_file(bed.pid, "net/route"))
        _write_client(bed)
        wait_for(lambda: bed.call_client("info").returncode == 0)
        path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        imported = bed.call_client("import", "--change", path, str(base), bootstrap_tag_for(host_architecture()))
        if imported.returncode:
            raise BedError(imported.stderr)
        yield bed


def _write_client(bed: Bed) -> None:
    """Put the engine's own client on the tests' PATH. It needs the libraries of the bed's root."""
    enter = shlex.join([str(shutil.which("nsenter")), f"--target={bed.pid}", "--mount", "--net", "--pid", "--uts"])
    client = bed.data / "bin" / bed.program
    client.parent.mkdir(exist_ok=True)
    client.write_text(f'#!/bin/sh\nPATH=/usr/local/bin:/usr/sbin:/usr/bin exec {enter} {bed.program} "$@"\n')
    client.chmod(0o755)
    if bed.program == "podman":  # This hides the machine's Docker, as the podman-docker package would replace it.
        client.with_name("docker").symlink_to("podman")


def _stop(bed: Bed, first: "subprocess.Popen[bytes]") -> None:
    """Kill the first process of the bed's namespace. Its parent exits only after all the others have ended."""
    if first.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(bed.pid, signal.SIGKILL)
    first.wait()


def list_children(pid: int) -> list[int]:
    listing = subprocess.run(["ps", "-o", "pid=", "--ppid", str(pid)], capture_output=True, check=False).stdout
    return list(map(int, listing.split()))


def _read_process_file(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text().strip()
    return ""


def _list_cgroups(name: str) -> set[Path]:
    """List the cgroups in which the engines put containers. Podman's has a fixed name."""
    patterns = [f"{controller}{parent}" for controller in ("", "*/") for parent in (name, "libpod_parent")]
    return {path for pattern in patterns for path in Path("/sys/fs/cgroup").glob(pattern)}


def _remove_new_cgroups(name: str, before: set[Path]) -> None:
    for parent in _list_cgroups(name) - before:
        for directory, _, _ in os.walk(parent, topdown=False):
            with contextlib.suppress(OSError):
                Path(directory).rmdir()

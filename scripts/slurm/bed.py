"""Starts Slurm in namespaces of its own, where it sees none of the machine's processes, cgroups or networks.

This machine plays the login node. The compute node is a Debian root that shares only the user's home directory and
the installed programs with it.
"""

import contextlib
import os
import pwd
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from scripts.engines.beds import bootstrap, check_user_namespaces, list_children

from dlc_matrix.engines.base import find_image_id
from dlc_matrix.engines.connection import connect_engine
from dlc_matrix.errors import HostError
from dlc_matrix.images.bases import bootstrap_base, bootstrap_tag, pull_image
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.files import cache_directory

HERE = Path(__file__).resolve().parent
RELEASES = ("bookworm", "trixie")
_PACKAGES = "iproute2 mount munge procps python3 slurm-client slurmctld slurmd socat tini tzdata"
_CLIENTS = ("sacct", "sbatch", "scancel", "scontrol", "sinfo", "squeue")
_USER = "member"


class BedError(Exception):
    """The cluster did not start."""


@dataclass(frozen=True)
class Cluster:
    root: Path
    programs: Path  # Apptainer's installation
    data: Path
    uid: int

    @property
    def environment(self) -> dict[str, str]:
        personal = ("XDG_", "DLC_MATRIX_", "SLURM_", "SBATCH_", "APPTAINER")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(personal)}
        programs = [self.data / "bin", Path(sys.executable).parent, self.programs / "bin"]
        return inherited | {
            "HOME": str(self.data / "home"),
            "USER": _USER,
            "LOGNAME": _USER,
            "TMPDIR": str(self.data / "tmp"),
            "PATH": os.pathsep.join([*map(str, programs), os.environ["PATH"]]),
            "PYTHONPYCACHEPREFIX": str(self.data / "tmp/bytecode"),  # the user cannot write to the checkout
            "SLURM_CONF": str(self.data / "etc/slurm.conf"),
            "TEST_SLURM_ADMIN": str(self.data / "run/admin.sock"),
        }

    def wrap(self, command: list[str]) -> list[str]:
        """Return a command line that runs `command` as the cluster's user, who may also use the Docker engine."""
        needed = [Path(sys.base_prefix), HERE.parents[1], Path(sys.prefix), self.root, self.programs]
        engine = Path(os.environ.get("DOCKER_HOST", "/var/run/docker.sock").removeprefix("unix://"))
        groups = f"--groups={engine.stat().st_gid}" if engine.exists() else "--clear-groups"
        login = ["unshare", "--mount", "bash", HERE / "login.sh", self.data, *needed, "--"]
        return list(map(str, [*login, "setpriv", f"--reuid={self.uid}", f"--regid={self.uid}", groups, *command]))

    def ask(self, *command: str) -> str:
        finished = subprocess.run(self.wrap(list(command)), env=self.environment, capture_output=True, check=False)
        return finished.stdout.decode().strip()

    def describe(self) -> str:
        return f"{self.ask('sinfo', '--version')} and {self.ask('apptainer', '--version')}, as {self.ask('id')}"


@contextlib.contextmanager
def start(release: str) -> Iterator[Cluster]:
    """Start the cluster. On leaving, stop it and delete all that it and its user stored."""
    if os.geteuid():
        raise BedError("starting the cluster needs root; run this with sudo")
    if refusal := check_user_namespaces():
        raise BedError(f"Apptainer needs user namespaces, which this host gives no ordinary user ({refusal})")
    root = bootstrap("root", release, f"--include={_PACKAGES.replace(' ', ',')}")
    programs = _install_apptainer()
    _provide_base_image()
    # The path is short because it holds sockets, and is not under /tmp, which is often in memory.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/var/tmp", ignore_cleanup_errors=True) as name:
        taken = {user.pw_uid for user in pwd.getpwall()}
        cluster = Cluster(root, programs, Path(name), next(uid for uid in range(52000, 60000) if uid not in taken))
        port = _find_free_port()
        _write_files(cluster, port, release)
        namespaces = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child"]
        # The kernel ends the process if this one dies, and with it everything in the cluster's namespaces.
        command = ["setpriv", "--pdeathsig=KILL", *namespaces, "bash", HERE / "node.sh", root, name, programs, port]
        with (cluster.data / "log.txt").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            first = subprocess.Popen(list(map(str, command)), start_new_session=True, **streams)
        try:
            _wait_for_node(cluster, first)
            yield cluster
        finally:
            # The parent of the namespace's first process exits only after all the others have ended.
            for pid in list_children(first.pid):
                os.kill(pid, signal.SIGKILL)
            first.wait()


def _install_apptainer() -> Path:
    programs = cache_directory("slurm") / "programs"
    if not (programs / "complete").exists():
        print("installing Apptainer from conda-forge", file=sys.stderr)
        subprocess.run([sys.executable, HERE.parent / "conda_tools.py", programs, "apptainer"], check=True)
        (programs / "complete").touch()
    return programs


def _provide_base_image() -> None:
    """Where no registry answers, the tests' base image has to be created, which takes root."""
    engine = connect_engine()
    if not find_image_id(engine, bootstrap_tag(engine)):
        try:
            pull_image(engine, "debian:12-slim", Cancellation(), lambda line: None)
        except HostError:
            bootstrap_base(engine, Cancellation(), lambda line: None)


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _write_files(cluster: Cluster, port: int, release: str) -> None:
    data = cluster.data
    data.chmod(0o755)
    for name in ("bin", "etc", "run", "home", "tmp"):
        (data / name).mkdir()
    for name in ("home", "tmp"):
        os.chown(data / name, cluster.uid, cluster.uid)
    (data / "etc/passwd").write_text(f"{_USER}:x:{cluster.uid}:{cluster.uid}::{data}/home:/bin/sh\n")
    (data / "etc/group").write_text(f"{_USER}:x:{cluster.uid}:\n")

    [plugins] = cluster.root.glob("usr/lib/*/slurm-wlm")
    settings = (HERE / "slurm.conf").read_text().format(port=port, data=data, plugins=plugins)
    (data / "etc/slurm.conf").write_text(settings)
    gpus = {"a100": "0-1", "t4": "2-3"}
    (data / "etc/gres.conf").write_text("".join(f"Name=gpu Type={t} File=/srv/nvidia[{n}]\n" for t, n in gpus.items()))
    # The node has no cgroup file system. Only newer releases can be told so.
    (data / "etc/cgroup.conf").write_text(f"CgroupPlugin={'cgroup/v1' if release == 'bookworm' else 'disabled'}\n")
    (data / "etc/job_submit.lua").write_text((HERE / "job_submit.lua").read_text())

    # Slurm's commands run on this machine's files, but with the libraries of the Debian root.
    [loader] = plugins.parent.glob("ld-linux-*")
    for name in _CLIENTS:
        command = [loader, "--library-path", f"{plugins.parent}:{plugins}", cluster.root / "usr/bin" / name]
        (data / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        (data / "bin" / name).chmod(0o755)


def _wait_for_node(cluster: Cluster, first: "subprocess.Popen[bytes]") -> None:
    deadline, admin = time.monotonic() + 60, cluster.data / "run/admin.sock"
    while not (admin.exists() and cluster.ask("sinfo", "--noheader", "--format=%T") == "idle"):
        if first.poll() is not None or time.monotonic() > deadline:
            last_lines = (cluster.data / "log.txt").read_text().splitlines()[-20:]
            raise BedError("\n".join(["the cluster did not start", *last_lines]))
        time.sleep(0.2)

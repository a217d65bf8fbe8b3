"""Access to the cluster that `scripts/slurm` starts."""

import os
import socket
import subprocess

ADMIN = os.environ.get("TEST_SLURM_ADMIN")
# Added to lists of runtimes, so that these cases are collected only when there is a cluster.
SLURM = ["apptainer", "slurm"] if ADMIN else []


def on_node(script):
    """Run a script as the node's administrator, which dlc-matrix is not, and return its output."""
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(ADMIN)
        link.sendall(f"{{\n{script}\n}} </dev/null\necho done\n".encode())
        link.shutdown(socket.SHUT_WR)
        output = link.makefile().read()
    assert output.endswith("done\n"), output
    return output.removesuffix("done\n")


def stop_controller():
    on_node("pid=$(cat /run/slurmctld.pid); kill $pid; while kill -0 $pid 2>/dev/null; do sleep 0.1; done")


def start_controller(options=""):
    on_node(f"slurmctld {options} >/dev/null 2>&1; until sinfo 2>&1 | grep -q node1; do sleep 0.2; done")


def ask(*command):
    """Run a command as the user."""
    return subprocess.check_output(command, text=True).strip()


def list_jobs(cell="", states="pending,running,suspended"):
    """Return the ids of dlc-matrix's jobs for the cells whose id starts with `cell`, oldest first."""
    rows = map(str.split, ask("squeue", "--noheader", f"--states={states}", "--format=%A %j").splitlines())
    return sorted((job for job, name in rows if name.startswith(f"dlc-matrix-{cell}")), key=int)

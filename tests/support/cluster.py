"""Access to the cluster that `scripts/cluster` starts. These helpers act as an administrator; dlc-matrix does not."""

import contextlib
import json
import os
import subprocess
import time
from pathlib import Path

REGISTRY = os.environ.get("TEST_CLUSTER_REGISTRY")
# Added to lists of runtimes, so that the Kubernetes cases are collected only when there is a cluster.
KUBERNETES = ["kubernetes"] if REGISTRY else []
NAMESPACE = "cells"


def admin(*arguments, given=None):
    command = ["kubectl", "--kubeconfig", os.environ["TEST_CLUSTER_ADMIN"], "--namespace", NAMESPACE, *arguments]
    finished = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
    assert not finished.returncode, finished.stderr
    return finished.stdout


def objects(kinds):
    return json.loads(admin("get", kinds, "--output=json"))["items"]


def apply(kind, name, version="v1", **fields):
    manifest = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}
    admin("apply", "--filename=-", given=json.dumps(manifest))


def on_node(script):
    command = ["docker", "exec", os.environ["TEST_CLUSTER_NODE"], "bash", "-ec", script]
    return subprocess.check_output(command, text=True)


def children_of(process):
    """Return the command line of each child process, by process id."""
    found = {}
    for directory in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{process.pid}\n" in (directory / "status").read_text():
                found[int(directory.name)] = (directory / "cmdline").read_text()
    return found


def until(condition, process=None, seconds=120):
    """Wait until `condition()` is true and return its value. Fail if `process` exits first."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert not process or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.2)
    return found

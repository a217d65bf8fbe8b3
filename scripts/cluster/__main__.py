"""A real Kubernetes cluster of one node, with a registry, inside one container of the local Docker engine.

    python scripts/cluster up             start it, and print the variables that lead to it
    python scripts/cluster down
    python scripts/cluster run COMMAND…   start it, run the command with those variables, and stop it

The node advertises two GPUs that it does not have, which is enough for the scheduler.
"""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from dlc_matrix.engines.base import find_image_id
from dlc_matrix.engines.connection import connect_engine
from dlc_matrix.errors import CellError, HostError
from dlc_matrix.host.network import Network
from dlc_matrix.images.bases import bootstrap_base, bootstrap_tag, pull_image
from dlc_matrix.images.layer_build import build_layer
from dlc_matrix.images.layers import Layer
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.files import cache_directory

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
NODE, NAMESPACE = "dlc-matrix-cluster", "cells"
GPUS, PRODUCT = 2, "NVIDIA-H100-80GB-HBM3"
FOLDER = cache_directory("cluster")
PROGRAMS, ADMIN, RUNNER = FOLDER / "programs", FOLDER / "admin.yaml", FOLDER / "runner.yaml"
DEBIAN = "busybox-static containerd containernetworking-plugins docker-registry iptables mount openssl runc"
# What containers within a container take. With --privileged the kubelet would change the machine's kernel settings.
RIGHTS = ["--cap-add=SYS_ADMIN", "--cap-add=NET_ADMIN", "--cap-add=SYS_PTRACE", "--cgroupns=private"]
RIGHTS += ["--security-opt=seccomp=unconfined", "--security-opt=apparmor=unconfined"]


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout.strip()


def kubectl(*words: object, config: Path = ADMIN) -> str:
    return output_of(PROGRAMS / "bin/kubectl", "--kubeconfig", config, *words)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def node_image(network: Network) -> str:
    engine, base = connect_engine(), "debian:12-slim"
    if find_image_id(engine, bootstrap_tag(engine)):
        base = bootstrap_tag(engine)
    else:
        try:
            pull_image(engine, base, Cancellation(), lambda line: None)
        except HostError:
            bootstrap_base(engine, Cancellation(), lambda line: None)
            base = bootstrap_tag(engine)
    layer = Layer("cluster", "the cluster's node", "system", {"PACKAGES": DEBIAN})
    tag = layer.compute_tag(base)
    if not find_image_id(engine, tag):
        print("building the node's image", file=sys.stderr)
        build_layer(engine, layer, base, tag, network, Cancellation(), lambda line: None)
    return tag


def install_programs() -> None:
    if not (PROGRAMS / "complete").exists():
        print("installing Kubernetes from conda-forge", file=sys.stderr)
        packages = [*(f"kubernetes-{part} 1.34.*" for part in ("server", "node", "client")), "etcd >=3.4"]
        output_of(sys.executable, HERE.parent / "conda_tools.py", PROGRAMS, *packages)
        (PROGRAMS / "complete").touch()
    shutil.copy(HERE / "node.sh", PROGRAMS)


def wait_for_node() -> None:
    ready = "/opt/cluster/bin/kubectl --kubeconfig /var/lib/cluster/admin.yaml wait --for condition=Ready node/node"
    deadline = time.monotonic() + 300
    while subprocess.run(["docker", "exec", NODE, *ready.split()], capture_output=True, check=False).returncode:
        if time.monotonic() > deadline or output_of("docker", "inspect", "-f", "{{.State.Running}}", NODE) != "true":
            subprocess.run(["docker", "logs", NODE], stdout=sys.stderr, check=False)
            raise SystemExit("error: the cluster did not start")
        time.sleep(1)


def furnish(api_port: int) -> None:
    """The GPUs, and a kubeconfig that has only the rights of the shipped RBAC."""
    admin = output_of("docker", "exec", NODE, "cat", "/var/lib/cluster/admin.yaml")
    for config in (ADMIN, RUNNER):
        config.touch(0o600)
        config.write_text(admin.replace(":6443", f":{api_port}"))
    capacity = {"status": {"capacity": {"nvidia.com/gpu": str(GPUS)}}}
    kubectl("patch", "node", "node", "--subresource=status", "--patch", json.dumps(capacity))
    kubectl("label", "node", "node", f"nvidia.com/gpu.product={PRODUCT}")
    kubectl("create", "namespace", NAMESPACE)
    kubectl("apply", "--namespace", NAMESPACE, "--filename", CHECKOUT / "kubernetes/rbac.yaml")
    account = f"--serviceaccount={NAMESPACE}:dlc-matrix"
    kubectl("create", "clusterrolebinding", "dlc-matrix-nodes", "--clusterrole=dlc-matrix-nodes", account)
    token = kubectl("create", "token", "dlc-matrix", "--namespace", NAMESPACE, "--duration=72h")
    kubectl("config", "set-credentials", "local", f"--token={token}", config=RUNNER)
    kubectl("config", "set-context", "local", "--namespace", NAMESPACE, config=RUNNER)
    kubectl("wait", "node/node", rf"--for=jsonpath={{.status.allocatable.nvidia\.com/gpu}}={GPUS}")


def up() -> dict[str, str]:
    if output_of("docker", "ps", "--all", "--quiet", "--filter", f"name=^{NODE}$"):
        raise SystemExit("error: the cluster is there already; stop it with `python scripts/cluster down`")
    network = Network.from_environment(CHECKOUT)
    install_programs()
    image, api_port, port = node_image(network), free_port(), free_port()
    print("starting the cluster", file=sys.stderr)
    # The registry has one port inside and out, so that an image has one name for the engine and for the node.
    options = ["--publish", f"127.0.0.1:{api_port}:6443", "--publish", f"127.0.0.1:{port}:{port}"]
    options += ["--volume", f"{PROGRAMS}:/opt/cluster:ro", "--volume", "/var/lib/cluster", "--tmpfs", "/run:exec"]
    try:
        command = ["bash", "/opt/cluster/node.sh", port]
        output_of("docker", "run", "--detach", "--init", "--name", NODE, *RIGHTS, *options, image, *command)
        wait_for_node()
        furnish(api_port)
    except BaseException:
        down()
        raise
    return {
        "PATH": f"{PROGRAMS / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "KUBECONFIG": str(RUNNER),
        "TEST_CLUSTER_ADMIN": str(ADMIN),
        "TEST_CLUSTER_NODE": NODE,
        "TEST_CLUSTER_REGISTRY": f"127.0.0.1:{port}",
    }


def down() -> None:
    subprocess.run(["docker", "rm", "--force", "--volumes", NODE], capture_output=True, check=False)
    for config in (ADMIN, RUNNER):
        config.unlink(missing_ok=True)


def main(words: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    match words:
        case ["up"]:
            print("\n".join(f"export {name}={shlex.quote(value)}" for name, value in up().items()))
        case ["down"]:
            down()
        case ["run", *command] if command:
            variables = up()
            try:
                return subprocess.call(command, env={**os.environ, **variables})
            finally:
                down()
        case _:
            print(__doc__, file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except CellError as problem:
        sys.exit(f"error: {problem.message}")
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {Path(error.cmd[0]).name} failed\n{error.stderr}")

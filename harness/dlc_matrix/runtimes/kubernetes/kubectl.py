"""Runs kubectl.

kubectl is used instead of a client library because it supports every login plugin, finds a pod's service account, and
keeps up with the protocols of `exec`.
"""

import json
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import IO, Any

from dlc_matrix.errors import HostError
from dlc_matrix.host.network import UNREACHABLE
from dlc_matrix.reasons import ReasonCode

Object = dict[str, Any]

_TIMEOUT_SECONDS = 60
_NO_ANSWER = re.compile(
    r"unable to connect|connection to the server|was refused|unable to handle the request|timeout|etcdserver|EOF", re.I
)
_NO_LOGIN = re.compile(r"must be logged in|provide credentials|getting credentials|\(Unauthorized\)")
_NO_PERMISSION = re.compile(r"cannot \w+ resource")


def build_command(namespace: str | None, *argv: str) -> list[str]:
    """Never add --request-timeout. It makes kubectl ignore a pod's service account (kubernetes/kubernetes#93474)."""
    program = shutil.which("kubectl")
    if not program:
        raise HostError(ReasonCode.NO_CLUSTER, "there is no kubectl on PATH; install it")
    return [program, *(["--namespace", namespace] if namespace else []), *argv]


def run_to_completion(
    command: Sequence[str], stdin: IO[bytes] | None = None, watch: Callable[[], None] | None = None
) -> "subprocess.CompletedProcess[str]":
    """Run a command. `watch` is called regularly, and can stop it by raising. Without `watch`, it has a timeout."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    with subprocess.Popen(
        command,
        stdin=stdin or subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # so that Ctrl-C does not end the call that deletes the Jobs
    ) as process:
        try:
            while watch or time.monotonic() < deadline:
                try:
                    stdout, stderr = process.communicate(timeout=0.5)
                except subprocess.TimeoutExpired:
                    if watch:
                        watch()
                else:
                    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
        finally:
            process.kill()
    raise HostError(
        ReasonCode.NO_CLUSTER, f"the cluster did not answer within {_TIMEOUT_SECONDS}s; check `kubectl cluster-info`"
    )


def run(namespace: str | None, *argv: str, stdin: IO[bytes] | None = None) -> str:
    finished = run_to_completion(build_command(namespace, *argv), stdin)
    if finished.returncode:
        raise classify_error(finished.stderr)
    return finished.stdout


def list_objects(namespace: str | None, *argv: str) -> list[Object]:
    return list(json.loads(run(namespace, "get", *argv, "--output=json"))["items"])


def create(namespace: str | None, manifest: Object) -> Object:
    # The file has no name, so a Secret is on no command line and cannot be left behind.
    with tempfile.TemporaryFile() as file:
        file.write(json.dumps(manifest).encode())
        file.seek(0)
        # The server validates the manifest. kubectl's own validation would fetch the API's schema for each cell.
        argv = ("create", "--filename=-", "--validate=false", "--output=json")
        return dict(json.loads(run(namespace, *argv, stdin=file)))


def classify_error(stderr: str) -> HostError:
    # Leave out kubectl's log lines, which repeat the error.
    detail = "\n".join(line for line in stderr.strip().splitlines() if not re.match(r"[EWI]\d{4} ", line)) or stderr
    if _NO_LOGIN.search(detail):
        return HostError(
            ReasonCode.NO_CLUSTER, f"the cluster does not take this login; renew it, or set KUBECONFIG\n{detail}"
        )
    if _NO_PERMISSION.search(detail):
        fix = "grant the rights in kubernetes/rbac.yaml, and check kubernetes.namespace"
        return HostError(ReasonCode.CLUSTER_REFUSED, f"the cluster denies this account; {fix}\n{detail}")
    if _NO_ANSWER.search(detail) or UNREACHABLE.search(detail):
        return HostError(
            ReasonCode.NO_CLUSTER, f"no cluster answers; check KUBECONFIG and `kubectl cluster-info`\n{detail}"
        )
    return HostError(ReasonCode.CLUSTER_REFUSED, f"kubectl failed: {detail}")

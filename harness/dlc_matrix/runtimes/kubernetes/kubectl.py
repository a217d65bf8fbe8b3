"""The kubectl command. It has every login plugin, finds a pod's own account, and keeps up with exec's protocols."""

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

_SECONDS = 60
_NO_ANSWER = re.compile(
    r"unable to connect|connection to the server|was refused|unable to handle the request|timeout|etcdserver|EOF", re.I
)
_NO_LOGIN = re.compile(r"must be logged in|provide credentials|getting credentials|\(Unauthorized\)")
_NO_RIGHT = re.compile(r"cannot \w+ resource")


def build_command(namespace: str | None, *words: str) -> list[str]:
    """With no --request-timeout, which makes kubectl ignore a pod's own account (kubernetes/kubernetes#93474)."""
    program = shutil.which("kubectl")
    if not program:
        raise HostError(ReasonCode.NO_CLUSTER, "there is no kubectl on PATH; install it")
    return [program, *(["--namespace", namespace] if namespace else []), *words]


def run_to_completion(
    command: Sequence[str], given: IO[bytes] | None = None, watch: Callable[[], None] | None = None
) -> "subprocess.CompletedProcess[str]":
    """`watch` is called while it runs, and ends it by raising. Without one it has a minute."""
    deadline = time.monotonic() + _SECONDS
    with subprocess.Popen(
        command,
        stdin=given or subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # so that Ctrl-C does not end the call that deletes the Jobs
    ) as process:
        try:
            while watch or time.monotonic() < deadline:
                try:
                    printed, complaint = process.communicate(timeout=0.5)
                except subprocess.TimeoutExpired:
                    if watch:
                        watch()
                else:
                    return subprocess.CompletedProcess(command, process.returncode, printed, complaint)
        finally:
            process.kill()
    raise HostError(
        ReasonCode.NO_CLUSTER, f"the cluster did not answer within {_SECONDS}s; check `kubectl cluster-info`"
    )


def run(namespace: str | None, *words: str, given: IO[bytes] | None = None) -> str:
    reply = run_to_completion(build_command(namespace, *words), given)
    if reply.returncode:
        raise classify_error(reply.stderr)
    return reply.stdout


def list_objects(namespace: str | None, *words: str) -> list[Object]:
    return list(json.loads(run(namespace, "get", *words, "--output=json"))["items"])


def create(namespace: str | None, manifest: Object) -> Object:
    # The file has no name, so a Secret is on no command line and cannot be left behind.
    with tempfile.TemporaryFile() as file:
        file.write(json.dumps(manifest).encode())
        file.seek(0)
        # The server checks it. kubectl's own check would fetch the whole API's schema for each cell.
        words = ("create", "--filename=-", "--validate=false", "--output=json")
        return dict(json.loads(run(namespace, *words, given=file)))


def classify_error(complaint: str) -> HostError:
    # Without kubectl's own log lines, which repeat the error.
    said = "\n".join(line for line in complaint.strip().splitlines() if not re.match(r"[EWI]\d{4} ", line)) or complaint
    if _NO_LOGIN.search(said):
        return HostError(
            ReasonCode.NO_CLUSTER, f"the cluster does not take this login; renew it, or set KUBECONFIG\n{said}"
        )
    if _NO_RIGHT.search(said):
        fix = "grant the rights in kubernetes/rbac.yaml, and check kubernetes.namespace"
        return HostError(ReasonCode.CLUSTER_REFUSED, f"the cluster denies this account; {fix}\n{said}")
    if _NO_ANSWER.search(said) or UNREACHABLE.search(said):
        return HostError(
            ReasonCode.NO_CLUSTER, f"no cluster answers; check KUBECONFIG and `kubectl cluster-info`\n{said}"
        )
    return HostError(ReasonCode.CLUSTER_REFUSED, f"kubectl failed: {said}")

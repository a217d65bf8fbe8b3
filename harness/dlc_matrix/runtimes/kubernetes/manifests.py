"""A cell's Job and Secret."""

import base64
import dataclasses
import os
import re
from collections.abc import Mapping

from dlc_matrix.images.publishing import pull_reference
from dlc_matrix.matrix.kubernetes import RESERVED_PREFIX
from dlc_matrix.runtimes.base import Job
from dlc_matrix.runtimes.container import CONTAINER_PATHS
from dlc_matrix.runtimes.kubernetes.kubectl import Object
from dlc_matrix.runtimes.payload import INCELL, Variables, build_variables
from dlc_matrix.scheduling.gpus import Gpu

RUN_LABEL, JOB_LABEL, CELL_ANNOTATION = (f"{RESERVED_PREFIX}{name}" for name in ("run", "job", "cell"))
GPU, ARCHITECTURE = "nvidia.com/gpu", "kubernetes.io/arch"
GPU_TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
CELL, SIDECAR = "cell", "courier"
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
# How long a pod stays without a word from the harness.
PATIENCE_SECONDS = 300
# For the code to go in and the results to come out.
SPARE_SECONDS = 1800
_WEEK = 7 * 86400
_COURIER_RESOURCES = {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}
# All that runs before the harness has sent its files.
_WAIT = f"""\
import os, runpy, sys, time
top, patience, began = sys.argv[2], float(sys.argv[3]), time.time()
while not os.path.exists(top + "/start"):
    if time.time() - max(began, os.stat(top).st_mtime) > patience:
        sys.exit("dlc-matrix sent no code")
    time.sleep(0.1)
runpy.run_path(top + "/harness/{INCELL}/pod.py", run_name="__main__")
"""


def make_job_name(cell_id: str, unique: str) -> str:
    """Its pod's name is six characters longer, and must stay within 63."""
    readable = re.sub("[^a-z0-9]+", "-", cell_id.lower())[: 52 - len(unique)].strip("-")
    return "-".join(filter(None, ["dlc", readable, unique]))


def build_pod_variables(job: Job) -> Variables:
    """Before a node has given the cards, only their number is known."""
    cards = job.gpus or tuple(Gpu(str(index), "", "", "") for index in range(job.placement.gpus))
    found = build_variables(dataclasses.replace(job, gpus=cards), CONTAINER_PATHS)
    # NVIDIA's images say "all". The device plugin overrides that, but only for a container that asks for a GPU.
    own = {"NVIDIA_DRIVER_CAPABILITIES": "compute,utility"} if cards else {}
    values = {**own, **found.values, **({} if cards else {VISIBLE_DEVICES: "void"})}
    passed = tuple(name for name in found.passed if name != VISIBLE_DEVICES)
    return Variables({name: value for name, value in values.items() if name not in passed}, passed)


def build_job_manifest(job: Job, name: str, run: str) -> Object:
    settings, table = job.cell.settings, job.cell.settings.kubernetes
    shared = {
        "labels": {**table.labels, RUN_LABEL: run, JOB_LABEL: name},
        "annotations": {**table.annotations, CELL_ANNOTATION: job.cell.id},
    }
    on_its_node = int(table.start_timeout + settings.timeout + SPARE_SECONDS)
    spec = {
        "backoffLimit": 0,  # a second pod would get no code
        # The harness keeps the time limits. These are for when it has been killed.
        "activeDeadlineSeconds": _WEEK + int(table.queue_timeout) + on_its_node,
        "ttlSecondsAfterFinished": 600,
        "template": {"metadata": shared, "spec": {**_pod(job, name), "activeDeadlineSeconds": on_its_node}},
    }
    metadata = _given({"name": name, "namespace": table.namespace, **shared})
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def build_secret_manifest(owner: Object, values: Mapping[str, str]) -> Object | None:
    """`owner` is the Job as the cluster has it."""
    if not values:
        return None
    about = owner["metadata"]
    reference = {"apiVersion": "batch/v1", "kind": "Job", "name": about["name"], "uid": about["uid"]}
    labels = {key: about["labels"][key] for key in (RUN_LABEL, JOB_LABEL)}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": about["name"], "labels": labels, "ownerReferences": [reference]},
        "immutable": True,
        "data": {name: base64.b64encode(os.fsencode(value)).decode() for name, value in values.items()},
    }


def _pod(job: Job, name: str) -> Object:
    settings, table, placement = job.cell.settings, job.cell.settings.kubernetes, job.placement
    one_of = [{"key": key, "operator": "In", "values": list(values)} for key, values in placement.labels.items()]
    affinity = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": one_of}]}}
    gpu_taint = [GPU_TOLERATION] if placement.gpus else []
    claims = dict.fromkeys([*filter(None, [table.cache]), *(volume.claim for volume in table.volumes)])
    volume_of = {claim: f"claim-{number}" for number, claim in enumerate(claims)}
    mounts: dict[str, Object] = {
        CONTAINER_PATHS.top: {"name": "work"},
        "/dev/shm": {"name": "shm"},
        **({str(CONTAINER_PATHS.caches): {"name": volume_of[table.cache]}} if table.cache else {}),
        **{one.target: {"name": volume_of[one.claim], "readOnly": one.read_only} for one in table.volumes},
    }
    cell = _container(job, CELL, mounts) | _given({"env": _environment(job, name), "resources": _resources(job)})
    courier = _container(job, SIDECAR, {CONTAINER_PATHS.top: mounts[CONTAINER_PATHS.top]})
    courier |= {"env": [{"name": VISIBLE_DEVICES, "value": "void"}], "resources": _COURIER_RESOURCES}
    return _given(
        {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 2,
            "nodeSelector": {ARCHITECTURE: ARCHITECTURES[job.locked.target.platform], **table.node_selector},
            "affinity": {"nodeAffinity": affinity} if one_of else None,
            "tolerations": [*gpu_taint, *table.tolerations],
            "runtimeClassName": table.runtime_class,
            "priorityClassName": table.priority_class,
            "serviceAccountName": table.service_account,
            "automountServiceAccountToken": bool(table.service_account),
            "enableServiceLinks": False,
            "imagePullSecrets": [{"name": secret} for secret in table.pull_secrets],
            "securityContext": {"runAsUser": 0, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [cell, courier],
            "volumes": [
                {"name": "work", "emptyDir": {}},
                {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": str(settings.shm_size)}},
                *({"name": volume_of[claim], "persistentVolumeClaim": {"claimName": claim}} for claim in claims),
            ],
        }
    )


def _container(job: Job, role: str, mounts: Mapping[str, Mapping[str, object]]) -> Object:
    return {
        "name": role,
        "image": pull_reference(job.image),
        "imagePullPolicy": "IfNotPresent",  # its name is a hash of its content
        "command": [job.image.python, "-I", "-c", _WAIT, role, CONTAINER_PATHS.top, str(PATIENCE_SECONDS)],
        "volumeMounts": [{**mount, "mountPath": path} for path, mount in mounts.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _environment(job: Job, secret: str) -> list[Object]:
    variables = build_pod_variables(job)
    return [
        # Kubernetes would expand $(NAME).
        *({"name": name, "value": value.replace("$", "$$")} for name, value in variables.values.items()),
        *({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name}}} for name in variables.passed),
    ]


def _resources(job: Job) -> Object:
    settings = job.cell.settings
    own = {"memory": str(settings.memory or ""), GPU: str(job.placement.gpus or "")}
    limits = {**settings.kubernetes.limits, **_given(own)}
    return _given({"requests": dict(settings.kubernetes.requests), "limits": limits})


def _given(fields: Mapping[str, object]) -> Object:
    return {name: value for name, value in fields.items() if value or value is False}

"""Builds the manifests of a cell's Job and Secret."""

import base64
import dataclasses
import os
import re
from collections.abc import Mapping

from dlc_matrix.host.architecture import DEBIAN_ARCHITECTURES
from dlc_matrix.images.publishing import pull_reference
from dlc_matrix.matrix.kubernetes import RESERVED_PREFIX
from dlc_matrix.runtimes.base import Job
from dlc_matrix.runtimes.container import CONTAINER_PATHS, VISIBLE_DEVICES, build_container_variables
from dlc_matrix.runtimes.kubernetes.kubectl import Object
from dlc_matrix.runtimes.payload import INCELL, Variables
from dlc_matrix.scheduling.gpus import Gpu

RUN_LABEL, JOB_LABEL, CELL_ANNOTATION = (f"{RESERVED_PREFIX}{name}" for name in ("run", "job", "cell"))
GPU, ARCHITECTURE = "nvidia.com/gpu", "kubernetes.io/arch"
GPU_TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
CELL, SIDECAR = "cell", "courier"
# How long a pod keeps running without hearing from dlc-matrix.
PATIENCE_SECONDS = 300
# Extra time for copying the code in and the results out.
SPARE_SECONDS = 1800
_WEEK = 7 * 86400
_SIDECAR_RESOURCES = {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}
# The command of both containers, which waits until dlc-matrix has sent its files.
_WAIT_SCRIPT = f"""\
import os, runpy, sys, time
top, patience, began = sys.argv[2], float(sys.argv[3]), time.time()
while not os.path.exists(top + "/start"):
    if time.time() - max(began, os.stat(top).st_mtime) > patience:
        sys.exit("dlc-matrix sent no code")
    time.sleep(0.1)
runpy.run_path(top + "/harness/{INCELL}/pod.py", run_name="__main__")
"""


def make_job_name(cell_id: str, unique: str) -> str:
    """Return a name of at most 57 characters. Its pod's name is six longer, and Kubernetes allows 63."""
    readable = re.sub("[^a-z0-9]+", "-", cell_id.lower())[: 52 - len(unique)].strip("-")
    return "-".join(filter(None, ["dlc", readable, unique]))


def build_pod_variables(job: Job) -> Variables:
    """Return the cell's variables. Until the pod runs only the number of GPUs is known, so placeholders are used."""
    gpus = job.gpus or tuple(Gpu(str(index), "", "", "") for index in range(job.placement.gpus))
    variables = build_container_variables(dataclasses.replace(job, gpus=gpus))
    # The device plugin sets this variable for a container that asks for a GPU.
    passed = tuple(name for name in variables.passed if name != VISIBLE_DEVICES)
    return Variables({name: value for name, value in variables.values.items() if name not in passed}, passed)


def build_job_manifest(job: Job, name: str, run: str) -> Object:
    settings, table = job.cell.settings, job.cell.settings.kubernetes
    shared = {
        "labels": {**table.labels, RUN_LABEL: run, JOB_LABEL: name},
        "annotations": {**table.annotations, CELL_ANNOTATION: job.cell.id},
    }
    pod_seconds = int(table.start_timeout + settings.timeout + SPARE_SECONDS)
    spec = {
        "backoffLimit": 0,  # a second pod would get no code
        # dlc-matrix enforces the time limits. These deadlines apply only if it has been killed.
        "activeDeadlineSeconds": _WEEK + int(table.queue_timeout) + pod_seconds,
        "ttlSecondsAfterFinished": 600,
        "template": {"metadata": shared, "spec": {**_build_pod(job, name), "activeDeadlineSeconds": pod_seconds}},
    }
    metadata = _drop_empty({"name": name, "namespace": table.namespace, **shared})
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def build_secret_manifest(owner: Object, values: Mapping[str, str]) -> Object | None:
    """Return the Secret, or None if there are no values. `owner` is the Job as the cluster returned it."""
    if not values:
        return None
    metadata = owner["metadata"]
    reference = {"apiVersion": "batch/v1", "kind": "Job", "name": metadata["name"], "uid": metadata["uid"]}
    labels = {key: metadata["labels"][key] for key in (RUN_LABEL, JOB_LABEL)}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": metadata["name"], "labels": labels, "ownerReferences": [reference]},
        "immutable": True,
        "data": {name: base64.b64encode(os.fsencode(value)).decode() for name, value in values.items()},
    }


def _build_pod(job: Job, name: str) -> Object:
    settings, table, placement = job.cell.settings, job.cell.settings.kubernetes, job.placement
    expressions = [{"key": key, "operator": "In", "values": list(values)} for key, values in placement.labels.items()]
    affinity = {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": expressions}]}
    }
    gpu_tolerations = [GPU_TOLERATION] if placement.gpus else []
    claims = dict.fromkeys([*filter(None, [table.cache]), *(volume.claim for volume in table.volumes)])
    volume_names = {claim: f"claim-{number}" for number, claim in enumerate(claims)}
    mounts: dict[str, Object] = {
        CONTAINER_PATHS.top: {"name": "work"},
        "/dev/shm": {"name": "shm"},
        **({str(CONTAINER_PATHS.caches): {"name": volume_names[table.cache]}} if table.cache else {}),
        **{
            volume.target: {"name": volume_names[volume.claim], "readOnly": volume.read_only}
            for volume in table.volumes
        },
    }
    cell = _build_container(job, CELL, mounts) | _drop_empty(
        {"env": _build_environment(job, name), "resources": _build_resources(job)}
    )
    sidecar = _build_container(job, SIDECAR, {CONTAINER_PATHS.top: mounts[CONTAINER_PATHS.top]})
    sidecar |= {"env": [{"name": VISIBLE_DEVICES, "value": "void"}], "resources": _SIDECAR_RESOURCES}
    return _drop_empty(
        {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 2,
            "nodeSelector": {ARCHITECTURE: DEBIAN_ARCHITECTURES[job.locked.target.platform], **table.node_selector},
            "affinity": {"nodeAffinity": affinity} if expressions else None,
            "tolerations": [*gpu_tolerations, *table.tolerations],
            "runtimeClassName": table.runtime_class,
            "priorityClassName": table.priority_class,
            "serviceAccountName": table.service_account,
            "automountServiceAccountToken": bool(table.service_account),
            "enableServiceLinks": False,
            "imagePullSecrets": [{"name": secret} for secret in table.pull_secrets],
            "securityContext": {"runAsUser": 0, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [cell, sidecar],
            "volumes": [
                {"name": "work", "emptyDir": {}},
                {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": str(settings.shm_size)}},
                *({"name": volume_names[claim], "persistentVolumeClaim": {"claimName": claim}} for claim in claims),
            ],
        }
    )


def _build_container(job: Job, role: str, mounts: Mapping[str, Mapping[str, object]]) -> Object:
    return {
        "name": role,
        "image": pull_reference(job.image),
        "imagePullPolicy": "IfNotPresent",  # its name is a hash of its content
        "command": [job.image.python, "-I", "-c", _WAIT_SCRIPT, role, CONTAINER_PATHS.top, str(PATIENCE_SECONDS)],
        "volumeMounts": [{**mount, "mountPath": path} for path, mount in mounts.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _build_environment(job: Job, secret: str) -> list[Object]:
    variables = build_pod_variables(job)
    return [
        # Kubernetes would expand $(NAME).
        *({"name": name, "value": value.replace("$", "$$")} for name, value in variables.values.items()),
        *({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name}}} for name in variables.passed),
    ]


def _build_resources(job: Job) -> Object:
    settings = job.cell.settings
    extra = {"memory": str(settings.memory or ""), GPU: str(job.placement.gpus or "")}
    limits = {**settings.kubernetes.limits, **_drop_empty(extra)}
    return _drop_empty({"requests": dict(settings.kubernetes.requests), "limits": limits})


def _drop_empty(fields: Mapping[str, object]) -> Object:
    return {name: value for name, value in fields.items() if value or value is False}

"""Interprets the status of a cell's Job and pod."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from dlc_matrix.errors import HostError
from dlc_matrix.images.publishing import format_push_hint, pull_reference
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.base import Job, WorkerLost
from dlc_matrix.runtimes.kubernetes.cluster import JobState
from dlc_matrix.runtimes.kubernetes.kubectl import Object
from dlc_matrix.runtimes.kubernetes.manifests import CELL, SIDECAR

_PULL_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_ABSENT = re.compile(r"not found|manifest unknown|name unknown|no match for platform", re.I)
# Pull errors that a kubelet would retry forever without success.
_DENIED = re.compile(
    r"unauthorized|denied|forbidden|no basic auth|authorization failed|x509|no such host|HTTP response to HTTPS"
    r"|InvalidImageName|ErrImageNeverPull",
    re.I,
)
_NEVER_ADMITTED = re.compile(
    r"violates PodSecurity|RuntimeClass .* not found|no PriorityClass|must specify|is invalid|usage per (Container|Pod)"
    r"|denied (the )?request|error looking up service account (?!\S+/default:)"
)


@dataclass(frozen=True)
class Wait:
    why: str
    has_node: bool = False


def find_wait_reason(job: Job, job_state: JobState, find_warning: Callable[[Object], str]) -> Wait | None:
    """Return why the cell is waiting, or None once both containers are running. Raise if they never will."""
    pod = job_state.pod
    if pod:
        _require_started(job, pod)
    require_alive(job_state, had_pod=False)
    if not pod:
        if job_state.job and job_state.job["spec"].get("suspend"):
            return Wait("its queue has not admitted it")
        warning = find_warning(job_state.job) if job_state.job else ""
        if _NEVER_ADMITTED.search(warning):
            raise HostError(
                ReasonCode.CLUSTER_REFUSED, f"the cluster refuses the cell's pod; check the kubernetes table\n{warning}"
            )
        return Wait(warning)
    if not pod["spec"].get("nodeName"):
        scheduled = _get_condition(pod, "PodScheduled")
        return Wait(scheduled.get("message") or scheduled.get("reason", ""))
    states = [get_container_state(pod, name) for name in (CELL, SIDECAR)]
    if all("running" in state for state in states):
        return None
    waiting: Object = next((state["waiting"] for state in states if "waiting" in state), {})
    detail = ": ".join(filter(None, [waiting.get("reason"), waiting.get("message")]))
    if waiting.get("reason") in _PULL_REASONS:
        _require_pullable(job, detail)
    return Wait(detail if "message" in waiting else find_warning(pod), has_node=True)


def require_alive(job_state: JobState, *, had_pod: bool = True) -> None:
    """Raise if the Job or its pod is gone or has stopped. A missing pod is an error only if `had_pod` is true."""
    job, pod = job_state.job, job_state.pod
    if not job or job["metadata"].get("deletionTimestamp"):
        # Somebody wants it stopped, so it is not submitted again.
        raise HostError(ReasonCode.POD_LOST, "the cell's Job was deleted by someone else; run the cell again")
    if not pod:
        if had_pod or job["status"].get("failed") or _get_condition(job, "Failed").get("status") == "True":
            raise WorkerLost("its pod was deleted")
        return
    status, disruption = pod["status"], _get_condition(pod, "DisruptionTarget")
    if status.get("reason") and status.get("phase") == "Failed":  # Evicted, UnexpectedAdmissionError, OutOf…
        raise WorkerLost(f"its node ended the pod ({status['reason']}: {status.get('message', '').strip()})")
    if disruption.get("status") == "True":
        raise WorkerLost(f"its pod was evicted ({disruption.get('reason')}: {disruption.get('message', '').strip()})")
    if pod["metadata"].get("deletionTimestamp"):
        raise WorkerLost("its pod was deleted")
    if ended := get_container_state(pod, SIDECAR).get("terminated"):
        raise WorkerLost(f"its pod stopped ({ended.get('reason')}, exit code {ended['exitCode']})")


def get_container_state(pod: Object, container: str) -> Object:
    statuses = pod["status"].get("containerStatuses", [])
    return next((dict(status["state"]) for status in statuses if status["name"] == container), {})


def _require_started(job: Job, pod: Object) -> None:
    ended = get_container_state(pod, CELL).get("terminated")
    disrupted = pod["status"].get("reason") or _get_condition(pod, "DisruptionTarget")
    if not ended or disrupted or pod["metadata"].get("deletionTimestamp"):
        return
    detail = f"{ended.get('reason')}, exit code {ended['exitCode']}\n{ended.get('message', '')}".strip()
    if job.placement.gpus and re.search("nvidia|CDI|prestart hook", detail, re.I):
        fix = f"check that its driver is new enough for {job.image.base}, and kubernetes.runtime-class"
        raise HostError(ReasonCode.GPU_UNUSABLE, f"the node could not give the cell its GPU; {fix}\n{detail}")
    raise HostError(
        ReasonCode.POD_NOT_STARTED, f"the cell's container ended before it had the code; check memory and env: {detail}"
    )


def _require_pullable(job: Job, detail: str) -> None:
    image = pull_reference(job.image)
    if _DENIED.search(detail):
        fix = f"check kubernetes.pull-secrets, and that it is there: {format_push_hint(job.locked)}"
        raise HostError(ReasonCode.NO_REGISTRY, f"the node could not pull {image}; {fix}\n{detail}")
    if _ABSENT.search(detail):
        raise HostError(ReasonCode.NO_IMAGE, f"the node finds no {image}; {format_push_hint(job.locked)}\n{detail}")


def _get_condition(subject: Object, kind: str) -> Object:
    return next(
        (dict(condition) for condition in subject["status"].get("conditions", []) if condition["type"] == kind), {}
    )

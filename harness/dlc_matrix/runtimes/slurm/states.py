"""Interprets the state of a job: why it waits, and whose doing its end was."""

import re

from dlc_matrix.errors import HostError
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.base import WorkerLost

# The states in which the cell's own files say how it ended.
ENDED_BY_CELL = ("COMPLETED", "FAILED", "OUT_OF_MEMORY", "TIMEOUT")
_ENDED_BY_CLUSTER = {
    "BOOT_FAIL": "its node did not boot",
    "NODE_FAIL": "its node failed",
    "PREEMPTED": "its job was preempted",
    "REVOKED": "its job was moved to another cluster",
}
# A job that is queued again would find the files of its first start, so it is replaced by a new one.
_REQUEUED = ("REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "SPECIAL_EXIT", "EXPEDITING")
FINAL_STATES = frozenset({*ENDED_BY_CELL, *_ENDED_BY_CLUSTER, "CANCELLED", "DEADLINE"})
PAUSED_STATES = ("SUSPENDED", "STOPPED")
# Not one of Slurm's. It no longer lists the job, and the job left no sign of how it ended.
VANISHED = "VANISHED"

# What slurmstepd writes to the job's output. The first match wins.
_LAST_WORDS = {
    "DUE TO TIME LIMIT": "TIMEOUT",
    "DUE TO PREEMPTION": "PREEMPTED",
    "DUE TO NODE FAILURE": "NODE_FAIL",
    "DUE TO JOB REQUEUE": "REQUEUED",
    r"oom[-_]kill event|exceeded memory limit": "OUT_OF_MEMORY",
    r"\*\*\* JOB \d+ ON \S+ CANCELLED": "CANCELLED",
}
_EXPLANATIONS = {
    "Resources": "the nodes that it needs are busy",
    "Priority": "other jobs are ahead of it",
    "JobHeldUser": "you have held it",
    "JobHeldAdmin": "an administrator has held it",
    "PartitionDown": "its partition is down",
    "BeginTime": "its start time has not come",
    "Reservation": "its reservation is not available",
    "Dependency": "a job that it depends on has not finished",
}
# Slurm keeps such a job in the queue, although no amount of waiting lets it start.
_NEVER_STARTS = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|DependencyNeverSatisfied|Invalid(Account|QOS)|QOSMin\w+"
    r"|(Account|QOS)NotAllowed|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|MaxMemPerLimit|Job's[ _](account|QOS)[ _]not.*"
)


def explain_wait(state: str, reason: str) -> str | None:
    """Return why a job has not started, if Slurm says. Raise if it never will."""
    if state == "CONFIGURING":
        return "its node is booting"
    if state not in ("PENDING", "RESV_DEL_HOLD") or reason in ("None", ""):
        return None
    if _NEVER_STARTS.fullmatch(reason):
        fix = "lower the cell's timeout" if re.search("Time|Wall", reason) else "check what the cell asks for"
        if reason == "PartitionConfig":  # Slurm says this of any limit, until its scheduler has looked at the job.
            fix = "compare the cell's timeout, memory and GPUs with the partition's limits"
        raise HostError(
            ReasonCode.UNSCHEDULABLE, f"Slurm will never start the job ({reason}); {fix}, or change the slurm table"
        )
    if re.search("requeued.held", reason):
        raise WorkerLost(f"its node could not start the job ({reason})")
    return f"{_EXPLANATIONS[reason]} ({reason})" if reason in _EXPLANATIONS else reason


def infer_state(slurm_output: str, exit_code: int | None) -> str:
    """Return the final state of a job that Slurm has forgotten, from what the job left behind."""
    for pattern, state in _LAST_WORDS.items():
        if re.search(pattern, slurm_output, re.I):
            return state
    return VANISHED if exit_code is None else "FAILED" if exit_code else "COMPLETED"


def correct_state(state: str, slurm_output: str) -> str:
    """Where memory is polled and not limited by a cgroup, a job that used too much is only FAILED or CANCELLED."""
    if state in ("FAILED", "CANCELLED") and infer_state(slurm_output, None) == "OUT_OF_MEMORY":
        return "OUT_OF_MEMORY"
    return state


def require_undisturbed(state: str, *, started: bool) -> None:
    """Raise WorkerLost if the cluster took the job away, and HostError if a new job would not be welcome."""
    if state in _ENDED_BY_CLUSTER:
        raise WorkerLost(_ENDED_BY_CLUSTER[state])
    if state in _REQUEUED or (started and state == "PENDING"):
        raise WorkerLost("its job was put back in the queue")
    if state == VANISHED:
        raise WorkerLost("its job left the queue without a result")
    if state == "CANCELLED":
        raise HostError(ReasonCode.JOB_LOST, "the cell's job was cancelled by someone else; run the cell again")
    if state == "DEADLINE":
        raise HostError(ReasonCode.UNSCHEDULABLE, "the job could not meet its deadline; change --deadline in options")

"""This run's Jobs in one namespace. However many cells ask about them, the cluster gets one question at a time."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlencode

from dlc_matrix.errors import HostError
from dlc_matrix.runtimes.kubernetes import kubectl
from dlc_matrix.runtimes.kubernetes.kubectl import Object
from dlc_matrix.runtimes.kubernetes.manifests import JOB_LABEL, RUN_LABEL
from dlc_matrix.util.concurrency import Cancellation

# How long the API server, or a pod, may be silent before it counts as gone.
SILENCE_SECONDS = 120


@dataclass(frozen=True)
class JobState:
    job: Object | None
    pod: Object | None


class _Listing:
    """Fetched again when it is stale. One that is slow to fetch stays fresh for longer."""

    def __init__(self, fetch: Callable[[], list[Object]], seconds: float) -> None:
        self._fetch = fetch
        self._seconds = seconds
        self._fetching = threading.Lock()
        self._stale_at = 0.0
        self._failing_since: float | None = None
        self._outage: HostError | None = None
        self._latest: tuple[float, list[Object]] = 0.0, []

    def latest(self) -> tuple[float, list[Object]]:
        """When it was asked for, and the answer."""
        if time.monotonic() >= self._stale_at and self._fetching.acquire(blocking=False):
            asked = time.monotonic()
            try:
                self._latest, self._failing_since, self._outage = (asked, self._fetch()), None, None
            except HostError as problem:
                self._failing_since = self._failing_since or asked
                if time.monotonic() - self._failing_since > SILENCE_SECONDS:
                    self._outage = problem
            finally:
                self._stale_at = time.monotonic() + min(max(self._seconds, 2 * (time.monotonic() - asked)), 10)
                self._fetching.release()
        if self._outage:
            raise HostError(self._outage.code, self._outage.message)
        return self._latest


class Namespace:
    def __init__(self, name: str | None, run: str, cancellation: Cancellation) -> None:
        """Raises HostError if the cluster is not there, or does not let this account look."""
        self.name = name
        self.run_id = run
        self._cancellation = cancellation
        self._created: dict[str, float] = {}
        self._sweeping = threading.Lock()
        self._selector = f"{RUN_LABEL}={run}"
        self._path = ""  # of the Jobs in the API, once one has shown which namespace is kubectl's own
        # A few at a time: each kubectl takes a tenth of a second and 50 MB.
        self._creating = threading.Semaphore(4)
        own = ("jobs.batch,pods", f"--selector={self._selector}")
        kubectl.list_objects(name, *own)
        self._own = _Listing(lambda: kubectl.list_objects(name, *own), 0.5)
        self._warnings = _Listing(self._fetch_warnings, 5)
        self._last_at_work = 0.0

    def submit(self, job: Object, secret: Callable[[Object], Object | None]) -> None:
        """The Secret comes second, to be owned by the Job from its first moment. The pod waits for it."""
        name = job["metadata"]["name"]
        with self._creating:
            self._cancellation.check()
            try:
                created = kubectl.create(self.name, job)
                self._path = f"/apis/batch/v1/namespaces/{created['metadata']['namespace']}/jobs"
            finally:  # a create that timed out may still have happened
                self._created[name] = time.monotonic()
            if manifest := secret(created):
                kubectl.create(self.name, manifest)

    def look(self, name: str) -> JobState | None:
        """None until there is a listing from after the Job was created."""
        asked, objects = self._own.latest()
        # Not those of deleted Jobs: on a lost node they stay for ever.
        current = [one for one in objects if one["metadata"]["labels"].get(JOB_LABEL) in self._created]
        if any(one["spec"].get("nodeName") for one in current):
            self._last_at_work = asked
        created = self._created.get(name)
        self._cancellation.check()
        if created is None or asked < created:
            return None
        mine = [one for one in current if one["metadata"]["labels"][JOB_LABEL] == name]
        mine.sort(key=lambda one: one["metadata"]["creationTimestamp"])
        return JobState(*(next((one for one in mine if one["kind"] == kind), None) for kind in ("Job", "Pod")))

    def last_at_work(self) -> float:
        """When a cell of this run last had a node, and so may have been what the others wait for."""
        return self._last_at_work

    def warning_about(self, subject: Object) -> str:
        uid = subject["metadata"]["uid"]
        events = [event for event in self._warnings.latest()[1] if event["involvedObject"].get("uid") == uid]
        return str(max(events, key=lambda event: event.get("lastTimestamp") or "").get("message", "")) if events else ""

    def delete(self, name: str) -> None:
        """With its pod and Secret."""
        if self._cancellation.requested and self._path:
            with self._sweeping:
                if name in self._created:
                    self._delete_all()
        elif name in self._created:
            options = ("--cascade=background", "--wait=false", "--ignore-not-found")
            try:
                kubectl.run(self.name, "delete", "jobs.batch", name, *options)
            finally:
                self._created.pop(name, None)

    def _delete_all(self) -> None:
        """In one request: a cancelled run has a few seconds, and kubectl by itself deletes five Jobs a second."""
        names = list(self._created)
        query = urlencode({"labelSelector": self._selector, "propagationPolicy": "Background"})
        kubectl.run(None, "delete", "--raw", f"{self._path}?{query}")
        for name in names:
            self._created.pop(name, None)

    def _fetch_warnings(self) -> list[Object]:
        try:
            return kubectl.list_objects(self.name, "events", "--field-selector=type=Warning")
        except HostError:
            return []  # they only explain a wait

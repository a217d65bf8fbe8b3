"""Creates, watches and deletes this run's Jobs in one namespace. All cells share one listing of them."""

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
    """A cached list of objects. The slower it is to fetch, the longer it is cached."""

    def __init__(self, fetch: Callable[[], list[Object]], seconds: float) -> None:
        self._fetch = fetch
        self._seconds = seconds
        self._fetching = threading.Lock()
        self._stale_at = 0.0
        self._failing_since: float | None = None
        self._outage: HostError | None = None
        self._latest: tuple[float, list[Object]] = 0.0, []

    def latest(self) -> tuple[float, list[Object]]:
        """Return the time at which the latest list was requested, and its objects."""
        if time.monotonic() >= self._stale_at and self._fetching.acquire(blocking=False):
            requested_at = time.monotonic()
            try:
                self._latest, self._failing_since, self._outage = (requested_at, self._fetch()), None, None
            except HostError as error:
                self._failing_since = self._failing_since or requested_at
                if time.monotonic() - self._failing_since > SILENCE_SECONDS:
                    self._outage = error
            finally:
                self._stale_at = time.monotonic() + min(max(self._seconds, 2 * (time.monotonic() - requested_at)), 10)
                self._fetching.release()
        if self._outage:
            raise HostError(self._outage.code, self._outage.message)
        return self._latest


class Namespace:
    def __init__(self, name: str | None, run: str, cancellation: Cancellation) -> None:
        """Raises HostError if the cluster is unreachable, or does not let this account list Jobs and pods."""
        self.name = name
        self.run_id = run
        self._cancellation = cancellation
        self._created: dict[str, float] = {}
        self._deleting = threading.Lock()
        self._selector = f"{RUN_LABEL}={run}"
        # The API path of the Jobs. It is known once a created Job has shown kubectl's default namespace.
        self._path = ""
        # Create only a few Jobs at once, because each kubectl takes a tenth of a second and 50 MB.
        self._creating = threading.Semaphore(4)
        query = ("jobs.batch,pods", f"--selector={self._selector}")
        kubectl.list_objects(name, *query)
        self._objects = _Listing(lambda: kubectl.list_objects(name, *query), 0.5)
        self._warnings = _Listing(self._fetch_warnings, 5)
        self._last_scheduled = 0.0

    def submit(self, job: Object, secret: Callable[[Object], Object | None]) -> None:
        """Create the Job and then its Secret, so that the Job owns the Secret from the start. The pod waits for it."""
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

    def get_state(self, name: str) -> JobState | None:
        """Return the Job and its pod, or None if the latest listing is from before the Job was created."""
        requested_at, objects = self._objects.latest()
        # Ignore the pods of deleted Jobs, which stay forever if their node is lost.
        current = [item for item in objects if item["metadata"]["labels"].get(JOB_LABEL) in self._created]
        if any(item["spec"].get("nodeName") for item in current):
            self._last_scheduled = requested_at
        created = self._created.get(name)
        self._cancellation.check()
        if created is None or requested_at < created:
            return None
        matching = [item for item in current if item["metadata"]["labels"][JOB_LABEL] == name]
        matching.sort(key=lambda item: item["metadata"]["creationTimestamp"])
        return JobState(*(next((item for item in matching if item["kind"] == kind), None) for kind in ("Job", "Pod")))

    def last_scheduled(self) -> float:
        """Return when a cell of this run last had a node. Until then, the other cells may have been waiting for it."""
        return self._last_scheduled

    def find_warning(self, subject: Object) -> str:
        uid = subject["metadata"]["uid"]
        events = [event for event in self._warnings.latest()[1] if event["involvedObject"].get("uid") == uid]
        return str(max(events, key=lambda event: event.get("lastTimestamp") or "").get("message", "")) if events else ""

    def delete(self, name: str) -> None:
        """Delete a Job, with its pod and its Secret."""
        if self._cancellation.requested and self._path:
            with self._deleting:
                if name in self._created:
                    self._delete_all()
        elif name in self._created:
            options = ("--cascade=background", "--wait=false", "--ignore-not-found")
            try:
                kubectl.run(self.name, "delete", "jobs.batch", name, *options)
            finally:
                self._created.pop(name, None)

    def _delete_all(self) -> None:
        """Delete all Jobs in one request. A cancelled run has only seconds, and kubectl deletes five Jobs a second."""
        names = list(self._created)
        query = urlencode({"labelSelector": self._selector, "propagationPolicy": "Background"})
        kubectl.run(None, "delete", "--raw", f"{self._path}?{query}")
        for name in names:
            self._created.pop(name, None)

    def _fetch_warnings(self) -> list[Object]:
        try:
            return kubectl.list_objects(self.name, "events", "--field-selector=type=Warning")
        except HostError:
            return []  # warnings only help to explain a wait

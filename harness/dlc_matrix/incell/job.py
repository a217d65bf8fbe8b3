"""The cell's orders, and the file that its processes report to."""

import json
import os
from typing import Any, Dict

JOB_VARIABLE = "DLC_MATRIX_JOB"
JOB_FILE = "job.json"
# Which tests a pytest process takes when each worker has a GPU of its own.
ONE_GPU, MANY_GPUS = "one-gpu", "many-gpus"
_LAUNCH_FILE = "launch.json"

Job = Dict[str, Any]
# What the entry script tells the pytest process that it is about to start.
Launch = Dict[str, Any]


def load_job() -> Job:
    return _load(os.environ[JOB_VARIABLE])


def plugin_job_path() -> str:
    """The plugins find the job beside their package, since a conftest.py may change or clear the environment."""
    return os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), JOB_FILE)


def load_plugin_job() -> Job:
    return _load(plugin_job_path()) if os.path.exists(plugin_job_path()) else load_job()


def save_launch(job: Job, launch: Launch) -> None:
    with open(scratch_path(job, _LAUNCH_FILE), "w", encoding="utf-8") as file:
        json.dump(launch, file)


def load_launch(job: Job) -> Launch:
    return _load(scratch_path(job, _LAUNCH_FILE))


def _load(path: str) -> Dict[str, Any]:
    with open(path, encoding="utf-8") as file:
        content: Dict[str, Any] = json.load(file)
    return content


def events_path(job: Job) -> str:
    return os.path.join(job["results"], "events.jsonl")


def scratch_path(job: Job, name: str) -> str:
    return os.path.join(job["scratch"], name)


def relative_to_code(job: Job, text: str) -> str:
    """Shorten the paths in the text that lead into the cell's copy of the code."""
    return text.replace(os.path.realpath(job["workspace"]) + os.sep, "")


class Events:
    """Each event is one append, so processes can share the file and a crash loses nothing written before it."""

    def __init__(self, job: Job) -> None:
        self._path = events_path(job)
        # Bound now: a test may have these mocked at the moment that its report is written.
        self._open, self._write, self._close, self._dumps = os.open, os.write, os.close, json.dumps

    def add(self, event: str, **fields: Any) -> None:
        line = self._dumps(dict(fields, event=event), default=str).encode() + b"\n"
        descriptor = self._open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        try:
            self._write(descriptor, line)
        finally:
            self._close(descriptor)

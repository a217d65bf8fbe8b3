"""The cell's orders, and the file that its processes report to."""

import json
import os
from typing import Any, Dict

JOB_VARIABLE = "DLC_MATRIX_JOB"
# Which tests a pytest process takes when each worker has a GPU of its own.
PASS_VARIABLE = "DLC_MATRIX_PASS"
ONE_GPU, MANY_GPUS = "one-gpu", "many-gpus"
# The file of tests that an earlier pytest process of this cell has dealt with.
SETTLED = "settled.json"

Job = Dict[str, Any]


def load_job() -> Job:
    with open(os.environ[JOB_VARIABLE], encoding="utf-8") as file:
        job: Job = json.load(file)
    return job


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

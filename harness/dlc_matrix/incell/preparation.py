"""The matrix's `install` and `before` commands."""

import json
import os
import sys
import tempfile
from typing import Dict, List

from .job import JOB_VARIABLE, Job, relative_to_code
from .processes import Stop, Supervisor, ended_with


def install(job: Job, supervisor: Supervisor) -> None:
    if not job["install"]:
        return
    path = os.path.join(os.path.dirname(os.environ[JOB_VARIABLE]), "installer.json")
    with open(path, encoding="utf-8") as file:
        installer = json.load(file)
    if not job["by_hand"]:
        os.remove(path)  # it may hold passwords, and this container may become an image
    env = {name: value for name, value in installer["env"].items() if name not in os.environ}
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as netrc:
        if installer["netrc"]:
            netrc.write(installer["netrc"])
            netrc.flush()
            env["NETRC"] = netrc.name
        _run_all("install", job["install"], job, supervisor, dict(env, UV_PYTHON=sys.executable))


def before(job: Job, supervisor: Supervisor) -> None:
    _run_all("before", job["before"], job, supervisor, {})


def _run_all(key: str, commands: List[str], job: Job, supervisor: Supervisor, env: Dict[str, str]) -> None:
    for command in commands:
        code, printed = supervisor.shell(command, job["workspace"], env, keep_servers=key == "before")
        if code:
            summary = "{}: `{}` {}".format(key, " ".join(command.split())[:120], ended_with(code))
            raise Stop(key + "-failed", summary + "\n" + relative_to_code(job, printed))

"""The matrix's `install` and `before` commands."""

import json
import os
import sys
import tempfile
from typing import Dict, Sequence

from .processes import Stop, Supervisor, ended_with
from .protocol import (
    INSTALLER_FILE,
    JOB_VARIABLE,
    JobSpec,
    ProblemCode,
    relative_to_code,
)


def install(job: JobSpec, supervisor: Supervisor) -> None:
    if not job.install:
        return
    path = os.path.join(os.path.dirname(os.environ[JOB_VARIABLE]), INSTALLER_FILE)
    with open(path, encoding="utf-8") as file:
        installer = json.load(file)
    if not job.manual:
        os.remove(path)  # it may hold passwords, and this container may become an image
    env = {name: value for name, value in installer["env"].items() if name not in os.environ}
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as netrc:
        if installer["netrc"]:
            netrc.write(installer["netrc"])
            netrc.flush()
            env["NETRC"] = netrc.name
        _run_all("install", job.install, job, supervisor, dict(env, UV_PYTHON=sys.executable))


def before(job: JobSpec, supervisor: Supervisor) -> None:
    _run_all("before", job.before, job, supervisor, {})


def _run_all(key: str, commands: Sequence[str], job: JobSpec, supervisor: Supervisor, env: Dict[str, str]) -> None:
    for command in commands:
        code, printed = supervisor.shell(command, job.workspace, env, keep_servers=key == "before")
        if code:
            summary = "{}: `{}` {}".format(key, " ".join(command.split())[:120], ended_with(code))
            raise Stop(
                ProblemCode.BEFORE_FAILED if key == "before" else ProblemCode.INSTALL_FAILED,
                summary + "\n" + relative_to_code(job, printed),
            )

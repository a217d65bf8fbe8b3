"""The cell's entry point. It installs the code, checks the environment and runs the tests."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from typing import Dict, Sequence

from . import plugins, versions
from .cuda_builds import FORCE_CUDA, find_cuda_source, has_nvcc
from .gpu_setup import set_up_gpus
from .measurement import measuring
from .plugins import PACKAGE
from .protocol import (
    INSTALLER_FILE,
    JOB_VARIABLE,
    MANY_GPUS,
    ONE_GPU,
    CellEnded,
    EventWriter,
    Installed,
    JobSpec,
    Note,
    Problem,
    ProblemCode,
    load_job,
    relative_to_code,
    scratch_path,
)
from .pytest_runner import FAILED, NO_TESTS, PytestRun
from .supervisor import CellError, Supervisor, claim_extensions_directory, describe_exit

_EXIT_NOT_RUN = 3


def main() -> int:
    job = load_job()
    os.makedirs(os.path.join(job.results, "artifacts"), exist_ok=True)
    os.makedirs(job.scratch, exist_ok=True)
    # If a pytest worker started the harness, this variable would make the cell's xdist controller act as a worker.
    os.environ.pop("PYTEST_XDIST_WORKER", None)
    # If tox started it, pytest would keep its cache in tox's directory, and --lf would choose tests by another run.
    os.environ.pop("TOX_ENV_DIR", None)
    if job.parts > 1:  # parameters that come from a set must have the same order in every part
        os.environ.setdefault("PYTHONHASHSEED", str(job.seed))
    _put_python_on_path(job)
    set_up_gpus(job)
    claim_extensions_directory(job)
    if not job.manual:
        return _Cell(job).run()
    from .manual import running_manually  # Each import adds to the start-up time of every cell.

    with running_manually(job):
        return _Cell(job).run()


def _put_python_on_path(job: JobSpec) -> None:
    first = [os.path.dirname(sys.executable)]
    if not os.path.exists(os.path.join(first[0], "python")):  # Debian has only python3
        first.append(job.scratch)
        if not os.path.lexists(scratch_path(job, "python")):
            os.symlink(sys.executable, scratch_path(job, "python"))
    os.environ["PATH"] = os.pathsep.join([*first, os.environ.get("PATH", os.defpath)])


class _Cell:
    def __init__(self, job: JobSpec) -> None:
        self._job = job
        self._events = EventWriter(job)
        self._supervisor = Supervisor(job, self._events)

    def run(self) -> int:
        job = self._job
        try:
            _run_install(job, self._supervisor, self._events)
            if job.stage == "install":
                self._supervisor.save_install_seconds()
                return 0  # no CellEnded event, because the test stage follows
            plugins.compile_plugins(job)
            _run_setup_commands("before", job.before, job, self._supervisor, {})
            code = 0 if job.stage == "shell" else self._check_and_test()
        except CellError as error:
            print("\ndlc-matrix: " + str(error).partition("\n")[0], flush=True)
            self._events.add(Problem(code=error.code, message=str(error)))
            code = _EXIT_NOT_RUN if error.code == ProblemCode.GPU_UNUSABLE else FAILED
        self._events.add(CellEnded())
        self._supervisor.relay()
        # The shell also opens after a failed install, so that the user can investigate.
        return self._open_shell() if job.stage == "shell" else code

    def _check_and_test(self) -> int:
        job = self._job
        found = versions.collect_installed()
        self._events.add(Installed(versions=found))
        mismatches = versions.find_mismatches(job, found)
        if mismatches:
            raise CellError(
                ProblemCode.WRONG_VERSION, "; ".join(mismatches) + "; check what base, setup, install and env change"
            )
        workdir = os.path.join(job.workspace, job.workdir)
        if not os.path.isdir(workdir):
            raise CellError(
                ProblemCode.NO_WORKDIR, 'workdir "{}" is not in the code; is it ignored by git?'.format(job.workdir)
            )
        with measuring(job, workdir):
            return self._test(workdir)

    def _test(self, workdir: str) -> int:
        job = self._job
        with self._supervisor.checking_gpus():
            if not job.commands:
                code = self._run_pytest(workdir)
                return code if versions.recheck_versions(job, self._events, "the tests") else FAILED
        from .commands import run_commands  # Most cells run pytest instead.

        plugins.add_to_site_packages(job)
        return run_commands(job, workdir, self._events, self._supervisor)

    def _run_pytest(self, workdir: str) -> int:
        job = self._job
        run = PytestRun(job, self._events, self._supervisor, workdir, "junit")
        if job.workers != "per-gpu" or len(job.gpus) < 2:
            workers = 0 if job.workers == "per-gpu" else int(job.workers)
            return run.run(["-n", str(workers)] if workers else [])
        plugin = ["-p", PACKAGE + ".per_gpu"]
        first = run.run([*plugin, "-n", str(len(job.gpus))], ONE_GPU)
        if not os.path.exists(scratch_path(job, MANY_GPUS)):
            return first
        options = [*plugin, "-n", "0"]
        if run.measured_coverage:
            options.append("--cov-append")
        second = PytestRun(job, self._events, self._supervisor, workdir, "junit-many-gpus").run(options, MANY_GPUS)
        return second if first in (0, NO_TESTS) else first

    def _open_shell(self) -> int:
        job = self._job
        workdir = os.path.join(job.workspace, job.workdir)
        env = dict(os.environ, PYTHONPATH=plugins.source_path(), PYTEST_PLUGINS=PACKAGE + ".marks")
        signal.signal(signal.SIGINT, lambda *_: None)  # leave Ctrl-C to the shell
        directory = workdir if os.path.isdir(workdir) else job.workspace
        return subprocess.call([shutil.which("bash") or "sh"], cwd=directory, env=env)


def _run_install(job: JobSpec, supervisor: Supervisor, events: EventWriter) -> None:
    if not job.install:
        return
    path = os.path.join(os.path.dirname(os.environ[JOB_VARIABLE]), INSTALLER_FILE)
    with open(path, encoding="utf-8") as file:
        installer = json.load(file)
    if not job.manual:
        os.remove(path)  # it may contain passwords, and this container may be committed as an image
    env = {name: value for name, value in installer["env"].items() if name not in os.environ}
    if not has_nvcc(os.environ):
        env.pop(FORCE_CUDA, None)
        source = find_cuda_source(job.workspace) if FORCE_CUDA in installer["env"] else None
        if source:
            advice = 'set toolkit = "devel", or put nvcc on PATH if there is no container'
            events.add(Note("the cell has no nvcc, so `install` could not compile {}; {}".format(source, advice)))
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as netrc:
        if installer["netrc"]:
            netrc.write(installer["netrc"])
            netrc.flush()
            env["NETRC"] = netrc.name
        _run_setup_commands("install", job.install, job, supervisor, dict(env, UV_PYTHON=sys.executable))


def _run_setup_commands(
    key: str, commands: Sequence[str], job: JobSpec, supervisor: Supervisor, env: Dict[str, str]
) -> None:
    for command in commands:
        code, output = supervisor.run_shell(command, job.workspace, env, keep_servers=key == "before")
        if code:
            summary = "{}: `{}` {}".format(key, " ".join(command.split())[:120], describe_exit(code))
            raise CellError(
                ProblemCode.BEFORE_FAILED if key == "before" else ProblemCode.INSTALL_FAILED,
                summary + "\n" + relative_to_code(job, output),
            )

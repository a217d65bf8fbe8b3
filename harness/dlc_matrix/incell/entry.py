"""The cell's one command: installs the code, checks the cell, and runs the tests."""

import os
import shutil
import signal
import subprocess
import sys

from . import extensions, folders, plugins, preparation, versions
from .commands import run_commands
from .launches import FAILED, NO_TESTS, PytestRun
from .plugins import PACKAGE
from .processes import Stop, Supervisor
from .protocol import (
    MANY_GPUS,
    ONE_GPU,
    CellEnded,
    EventWriter,
    Installed,
    JobSpec,
    Problem,
    ProblemCode,
    load_job,
    scratch_path,
)

_NOT_RUN = 3


def main() -> int:
    job = load_job()
    os.makedirs(os.path.join(job.results, "artifacts"), exist_ok=True)
    os.makedirs(job.scratch, exist_ok=True)
    # Inherited from a pytest that started the harness, this would make our controller look like a worker.
    os.environ.pop("PYTEST_XDIST_WORKER", None)
    _put_own_python_first(job)
    extensions.take_a_folder(job)
    if not job.manual:
        return _Cell(job).run()
    folders.forget_last_run(job)
    folders.copy_source(job)
    try:
        return _Cell(job).run()
    finally:
        folders.mask_results(job)
        folders.hand_back_results(job)
        for deviation in job.deviations:
            print("dlc-matrix: not as the matrix asks: " + deviation)


def _put_own_python_first(job: JobSpec) -> None:
    first = [os.path.dirname(sys.executable)]
    if not os.path.exists(os.path.join(first[0], "python")):  # Debian has python3 alone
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
            preparation.install(job, self._supervisor)
            if job.stage == "install":
                self._supervisor.save_install_seconds()
                return 0  # with no event: the cell is not at its end
            plugins.compile_plugins(job)
            preparation.before(job, self._supervisor)
            code = 0 if job.stage == "shell" else self._test()
        except Stop as stop:
            print("\ndlc-matrix: " + str(stop).partition("\n")[0], flush=True)
            self._events.add(Problem(code=stop.code, message=str(stop)))
            code = _NOT_RUN if stop.code == ProblemCode.GPU_UNUSABLE else FAILED
        self._events.add(CellEnded())
        self._supervisor.relay()
        # Even after a failed install, which is when a shell is most wanted.
        return self._shell() if job.stage == "shell" else code

    def _test(self) -> int:
        job = self._job
        found = versions.installed()
        self._events.add(Installed(versions=found))
        wrong = versions.mismatches(job, found)
        if wrong:
            raise Stop(ProblemCode.WRONG_VERSION, "; ".join(wrong) + "; check what base, setup, install and env change")
        workdir = os.path.join(job.workspace, job.workdir)
        if not os.path.isdir(workdir):
            raise Stop(
                ProblemCode.NO_WORKDIR, 'workdir "{}" is not in the code; is it ignored by git?'.format(job.workdir)
            )
        with self._supervisor.checking_gpus():
            if not job.commands:
                code = self._all_passes(workdir)
                return code if versions.still_as_locked(job, self._events, "the tests") else FAILED
        plugins.add_to_site_packages(job)
        return run_commands(job, workdir, self._events, self._supervisor)

    def _all_passes(self, workdir: str) -> int:
        job = self._job
        run = PytestRun(job, self._events, self._supervisor, workdir, "junit")
        if job.workers != "per-gpu" or len(job.gpus) < 2:
            workers = 0 if job.workers == "per-gpu" else int(job.workers)
            return run.run(["-n", str(workers)] if workers else [])
        plugin = ["-p", PACKAGE + ".per_gpu"]
        first = run.run([*plugin, "-n", str(len(job.gpus))], ONE_GPU)
        if not os.path.exists(scratch_path(job, MANY_GPUS)):
            return first
        options = [*plugin, "-n", "0", *["--cov-append"] * run.measured_coverage]
        second = PytestRun(job, self._events, self._supervisor, workdir, "junit-many-gpus").run(options, MANY_GPUS)
        return second if first in (0, NO_TESTS) else first

    def _shell(self) -> int:
        job = self._job
        workdir = os.path.join(job.workspace, job.workdir)
        env = dict(os.environ, PYTHONPATH=plugins.source_path(), PYTEST_PLUGINS=PACKAGE + ".marks")
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the shell's
        folder = workdir if os.path.isdir(workdir) else job.workspace
        return subprocess.call([shutil.which("bash") or "sh"], cwd=folder, env=env)

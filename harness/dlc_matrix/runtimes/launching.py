"""Starts a cell from a directory that holds all of its files, through `incell/launcher.py`."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dlc_matrix.errors import HostError
from dlc_matrix.host.snapshot import SnapshotContents
from dlc_matrix.incell.launcher import SETTINGS_FILE, STARTED_FILE
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import ExitStatus
from dlc_matrix.runtimes.base import Job, Output
from dlc_matrix.runtimes.local import TOOL_VARIABLES, build_process_variables, collect_results, run_entry
from dlc_matrix.runtimes.payload import INCELL, CellPaths, Stage, build_payload
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.files import write_atomically

# These name a directory for the cell's temporary files.
SCRATCH_VARIABLES = ("TMPDIR", "APPTAINER_WORKDIR")


@dataclass(frozen=True)
class Launch:
    """How a cell is started. Neither the command nor its environment has a secret."""

    directory: Path  # as this machine sees `paths.top`
    paths: CellPaths
    python: str
    # The command that runs the cell's Python in its container, if it has one.
    wrapper: Sequence[str] = ()
    # The variables that the cell gets before its own.
    defaults: Mapping[str, str] = field(default_factory=dict)
    # The names of the variables that the cell inherits. None stands for all, as a container has only the image's.
    kept: Sequence[str] | None = None

    @property
    def command(self) -> list[str]:
        return [*self.wrapper, self.python, "-I", f"{self.paths.harness}/{INCELL}/launcher.py", self.paths.top]

    @property
    def started(self) -> Path:
        return self.directory / STARTED_FILE

    def write_files(self, job: Job, stage: Stage, *, by_hand: SnapshotContents | None = None) -> None:
        """Write the payload and the variables. The directory must be private, as these may have secrets."""
        settings = {
            "variables": {**self.defaults, **build_process_variables(job, self.paths)},
            "kept": self.kept,
            "home": f"{self.paths.top}/home" if self.wrapper else None,
            "scheduled_gpus": job.placement.gpus,
        }
        files = {**build_payload(job, self.paths, stage, by_hand=by_hand), SETTINGS_FILE: json.dumps(settings).encode()}
        self.started.unlink(missing_ok=True)
        for name, content in files.items():
            write_atomically(self.directory / "harness" / name, content)


def build_launch_environment(scratch: Path | None = None) -> dict[str, str]:
    """The caller's other variables, such as APPTAINER_BIND, are left out."""
    inherited = {name: os.environ[name] for name in TOOL_VARIABLES if name in os.environ}
    return {**inherited, **(dict.fromkeys(SCRATCH_VARIABLES, str(scratch)) if scratch else {})}


def run_here(
    launch: Launch, job: Job, stage: Stage, scratch: Path, output: Output, artifacts: Path, cancellation: Cancellation
) -> ExitStatus:
    """Run one stage of the cell on this machine. After an install that succeeded, the results stay in place."""
    launch.write_files(job, stage)
    transcript = _Transcript(output)
    environment = build_launch_environment(scratch)
    status, relayed = run_entry(launch.command, environment, str(launch.directory), job, transcript, cancellation)
    if stage != "install" or status.exit_code:
        collect_results(launch.directory / "results", relayed, output, artifacts, cancellation)
    cancellation.check()
    if not launch.started.exists():
        detail = transcript.beginning.decode(errors="replace").strip()
        raise HostError(ReasonCode.ENGINE_ERROR, f"the cell could not be started; run `dlc-matrix doctor`\n{detail}")
    return status


class _Transcript:
    """Passes a cell's output on, and keeps its beginning."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self.event, self.waiting, self.placed = output.event, output.waiting, output.placed
        self.beginning = b""

    def log(self, data: bytes) -> None:
        self.beginning += data[: 2000 - len(self.beginning)]
        self._output.log(data)


def remove_tree(path: Path) -> None:
    """Remove a directory, including what a test or an image has made read-only."""
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        for parent, directories, _ in os.walk(path):
            for directory in (Path(parent, name) for name in directories):
                if not directory.is_symlink():
                    directory.chmod(0o700)
        shutil.rmtree(path)

"""Checks dlc-matrix on a GPU machine that has no Docker and no network. It needs only the standard library."""

import argparse
import signal
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from bundle import BUNDLE, pack
from machine import Machine, Skipped, StepFailed
from steps import STEPS

# This leaves time to stop a step and save the reports within ten minutes.
SECONDS = 540
EXIT_FAILED, EXIT_INCOMPLETE = 1, 3


def run(out: Path, names: list[str], seconds: float) -> int:
    if not (BUNDLE / "harness.txt").exists():
        sys.exit(f"error: {BUNDLE} is missing; run `scripts/gpu-check pack` on a machine with a network, and copy it")
    out.mkdir(parents=True, exist_ok=True)
    statuses = set()
    with (
        tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch,
        (out / "log.txt").open("a", buffering=1, encoding="utf-8") as log,
        (out / "summary.txt").open("a", buffering=1, encoding="utf-8") as summary,
    ):
        machine = Machine(Path(scratch), out, log, time.monotonic() + seconds)
        try:
            machine.set_up()
        except (StepFailed, Skipped) as error:
            sys.exit(f"error: could not install the bundle: {error}; see {log.name}")
        for name in names:
            started = time.monotonic()
            status, message = run_step(name, machine)
            statuses.add(status)
            line = f"{status:8}{name:10}{time.monotonic() - started:4.0f}s  {message}"
            for file in (sys.stdout, summary):
                print(line, file=file, flush=True)
        with tarfile.open(out / f"reports-{time.strftime('%H%M%S')}.tar.gz", "w:gz") as archive:
            for reports in sorted(Path(scratch).glob("projects/*/reports")):
                archive.add(reports, reports.parent.name)
    return EXIT_FAILED if "failed" in statuses else 0 if statuses == {"passed"} else EXIT_INCOMPLETE


def run_step(name: str, machine: Machine) -> tuple[str, str]:
    try:
        message = STEPS[name](machine)
    except Skipped as reason:
        return "skipped", str(reason)
    except StepFailed as error:
        return "failed", str(error)
    except Exception as error:  # Time on a GPU is scarce, so a bug in one step must not cost the others.
        return "failed", f"the step itself failed with {error!r}"
    return ("passed", message) if machine.gpus else ("partial", f"without a GPU: {message}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    packing = commands.add_parser("pack", help=f"download what the GPU machine may lack into {BUNDLE.name}/")
    packing.add_argument("--platform", choices=["x86_64", "aarch64"], default="x86_64", help="of the GPU machine")
    running = commands.add_parser("run", help="run the steps on the GPU machine")
    running.add_argument("outdir", type=Path)
    running.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEPS)}; the default is all")
    running.add_argument("--seconds", type=float, default=SECONDS, help="the time limit (default: %(default)s)")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if arguments.command == "pack":
        pack(arguments.platform)
        return 0
    if unknown := [name for name in arguments.steps if name not in STEPS]:
        parser.error(f"there is no step {unknown[0]}; choose from {', '.join(STEPS)}")
    return run(arguments.outdir.resolve(), list(dict.fromkeys(arguments.steps or STEPS)), arguments.seconds)


if __name__ == "__main__":
    sys.exit(main())

"""Starts the scripts, each with a free port and a time limit, and leaves none of their processes behind."""

import collections
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from kit import compat
from kit.hardware import GPUS, cards, skip_if_holding_an_exclusive_gpu

SUITE = Path(__file__).resolve().parents[1]
SCRIPTS = SUITE / "scripts"
SECONDS = 600
_MARK = "SUITE_LAUNCH"

Finished = collections.namedtuple("Finished", "code log")


class TimedOut(AssertionError):
    pass


def once(launch):
    """Remembers a failure too, or each test that shares a launch would wait out its time limit again."""
    outcomes = {}

    def remembered(*arguments):
        if arguments not in outcomes:
            try:
                outcomes[arguments] = launch(*arguments)
            except Exception as error:
                outcomes[arguments] = error
        if isinstance(outcomes[arguments], Exception):
            raise outcomes[arguments]
        return outcomes[arguments]

    return remembered


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def variables(ranks, first=0):
    """For that many ranks, on the cell's cards from the `first`."""
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, cards()[first : first + ranks])),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SUITE), os.environ.get("PYTHONPATH")])),
        "TOKENIZERS_PARALLELISM": "false",
    }


def torchrun(ranks):
    return [sys.executable, *compat.torchrun(), f"--nproc_per_node={ranks}", f"--master_port={free_port()}"]


def deepspeed(ranks):
    # With --num_gpus it would take the machine's first cards, whoever has them.
    where = ["--include", "localhost:" + ",".join(map(str, cards()[:ranks]))] if GPUS else [f"--num_gpus={ranks}"]
    return [sys.executable, "-m", "deepspeed.launcher.runner", *where, f"--master_port={free_port()}"]


def run_together(commands, *, cwd, seconds=SECONDS):
    """Runs each pair of a command and its variables, of which None unsets one. The first to fail ends the others."""
    skip_if_holding_an_exclusive_gpu()
    mark, deadline = uuid.uuid4().hex, time.monotonic() + seconds
    with tempfile.TemporaryFile() as log:
        options = {"cwd": str(cwd), "stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT}
        processes = []
        try:
            for command, env in commands:
                env = {name: value for name, value in {**os.environ, **env, _MARK: mark}.items() if value is not None}
                processes.append(subprocess.Popen(list(map(str, command)), env=env, start_new_session=True, **options))
            code = _wait(processes, deadline)
        finally:
            _end(processes, mark)
        log.seek(0)
        printed = log.read().decode(errors="replace")
    print(printed)
    if code is None:
        raise TimedOut(f"still running after {seconds:g} seconds")
    return Finished(code, printed)


def run_script(name, orders, folder, *, ranks=1, launcher=torchrun, seconds=SECONDS):
    """A script reads `orders.json` from its folder, and leaves `result.json` there."""
    (folder / "orders.json").write_text(json.dumps(orders))
    env = variables(ranks)
    if launcher is deepspeed:
        # It picks among all the cards itself. With none, old releases count devices by LOCAL_SIZE or by numactl.
        env.update({"CUDA_VISIBLE_DEVICES": None} if GPUS else {"LOCAL_SIZE": str(ranks)})
    if ranks == 1 and launcher is torchrun:  # which would import torch only to set these
        env.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        command = [sys.executable]
    else:
        command = launcher(ranks)
    finished = run_together([([*command, SCRIPTS / name], env)], cwd=folder, seconds=seconds)
    errors = [line for line in finished.log.splitlines() if "Error: " in line]
    assert finished.code == 0, f"{name} exited with {finished.code}: {errors[0] if errors else 'see its output'}"
    return json.loads((folder / "result.json").read_text())


def _wait(processes, deadline):
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        if any(codes) or None not in codes:
            return next(filter(None, codes), 0)
        time.sleep(0.05)
    return None


def _end(processes, mark):
    for process in processes:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    # torchrun gives each rank a process group of its own.
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"{_MARK}={mark}".encode() in environ.read_bytes().split(b"\0"):
                os.kill(int(environ.parent.name), signal.SIGKILL)

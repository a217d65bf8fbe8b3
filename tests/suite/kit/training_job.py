"""Runs a script as SageMaker and its training toolkit would, in this cell and with no AWS account."""

import collections
import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

from kit import launch
from kit.hardware import GPUS

OPT_ML = "/opt/ml"

Job = collections.namedtuple("Job", "code log model output")


@contextlib.contextmanager
def base_folder(scratch):
    """The image's own /opt/ml while that is empty and no other worker could want it, and else a stand-alone one."""
    real = Path(OPT_ML)
    before = set(real.rglob("*"))
    if "PYTEST_XDIST_WORKER" in os.environ or not os.access(OPT_ML, os.W_OK) or not all(map(Path.is_dir, before)):
        yield scratch / "ml"
        return
    try:
        yield real
    finally:
        for path in sorted(set(real.rglob("*")) - before, reverse=True):
            path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()


def fit(base, entry_point, hyperparameters, channels, *, distribution=None, ranks=1):
    """`channels` are folders by name. `distribution` is "torch_distributed" or "multi_worker_mirrored_strategy"."""
    moved = {key: _moved(value, base) for key, value in hyperparameters.items()}
    moved["sagemaker_program"] = entry_point.name
    if distribution:
        moved[f"sagemaker_{distribution}_enabled"] = True
    hosts = [f"algo-{n + 1}" for n in range(ranks if distribution == "multi_worker_mirrored_strategy" else 1)]
    _lay_out(base, entry_point, moved, channels, hosts)

    # From here on, only what the container finds on its disk counts.
    stored = json.loads((base / "input/config/hyperparameters.json").read_text())
    decoded = {key: json.loads(text) for key, text in stored.items()}
    own = {key: value for key, value in decoded.items() if not key.startswith("sagemaker_")}
    launcher = launch.torchrun(ranks) if decoded.get("sagemaker_torch_distributed_enabled") else [sys.executable]
    command = [*launcher, decoded["sagemaker_program"], *arguments_of(own)]
    cluster = {"worker": [f"127.0.0.1:{launch.free_port()}" for _ in hosts]}
    commands = []
    for number, host in enumerate(hosts):
        env = {**launch.variables(ranks // len(hosts), number), **_variables(base, own, decoded, hosts, host)}
        env["SM_NUM_GPUS"] = str(ranks // len(hosts) if GPUS else 0)
        if len(hosts) > 1:
            env["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": number}})
        commands.append((command, env))
    finished = launch.run_together(commands, cwd=base / "code")
    _mark_the_end(base / "output", finished, command)
    return Job(int(finished.code != 0), finished.log, base / "model", base / "output")


def arguments_of(hyperparameters):
    def text(value):
        if isinstance(value, dict):
            return ",".join(f"{key}={item}" for key, item in sorted(value.items()))
        return "" if value is None else str(value)

    pairs = sorted(hyperparameters.items())
    return [word for key, value in pairs for word in (("--" if len(key) > 1 else "-") + key, text(value))]


def _moved(value, base):
    return str(base) + value[len(OPT_ML) :] if isinstance(value, str) and value.startswith(OPT_ML + "/") else value


def _lay_out(base, entry_point, hyperparameters, channels, hosts):
    for folder in ("code", "input/config", "input/data", "model", "output/data"):
        (base / folder).mkdir(parents=True, exist_ok=True)
    shutil.copy(str(entry_point), str(base / "code"))
    for name, folder in channels.items():
        shutil.copytree(str(folder), str(base / "input/data" / name))
    files = {
        "hyperparameters": {key: json.dumps(value) for key, value in hyperparameters.items()},
        "resourceconfig": {"current_host": hosts[0], "hosts": hosts, "network_interface_name": "lo"},
        "inputdataconfig": {name: {"TrainingInputMode": "File"} for name in channels},
    }
    for name, content in files.items():
        (base / "input/config" / f"{name}.json").write_text(json.dumps(content))


def _variables(base, own, everything, hosts, host):
    channels = sorted(json.loads((base / "input/config/inputdataconfig.json").read_text()))
    folders = {"MODEL": "model", "OUTPUT": "output", "OUTPUT_DATA": "output/data", "INPUT": "input"}
    values = {
        **{f"{name}_DIR": str(base / path) for name, path in {**folders, "INPUT_CONFIG": "input/config"}.items()},
        **{f"CHANNEL_{name.upper()}": str(base / "input/data" / name) for name in channels},
        **{f"HP_{key.upper()}": value for key, value in own.items()},
        "CHANNELS": channels,
        "HPS": own,
        "USER_ARGS": arguments_of(own),
        "USER_ENTRY_POINT": everything["sagemaker_program"],
        "FRAMEWORK_PARAMS": {key: value for key, value in everything.items() if key.endswith("_enabled")},
        "HOSTS": hosts,
        "CURRENT_HOST": host,
        "NETWORK_INTERFACE_NAME": "lo",
        "NUM_CPUS": os.cpu_count(),
    }

    def text(value):
        if value is None or isinstance(value, str):
            return value or ""
        return json.dumps(value, separators=(",", ":"), sort_keys=True)

    return {"SAGEMAKER_BASE_DIR": str(base), **{f"SM_{name}": text(value) for name, value in values.items()}}


def _mark_the_end(output, finished, command):
    if not finished.code:
        (output / "success").touch()
    elif not (output / "failure").exists():
        lines = [f"ExitCode {finished.code}", f'ErrorMessage "{finished.log[-700:]}"', f'Command "{" ".join(command)}"']
        (output / "failure").write_text("\n".join(lines), encoding="utf-8")

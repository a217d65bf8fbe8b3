"""Runs plain `python -m pytest` in a cell's locked environment, without the harness's entry script or plugins."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from dlc_matrix.host.network import CERTIFICATE_VARIABLES, Network
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.settings import Settings
from dlc_matrix.runtimes.payload import list_install_commands
from dlc_matrix.util.files import cache_directory

from .sources import TrialError, git

_INHERITED = ("HOME", "USER", "LOGNAME", "TMPDIR", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH")


def pytest_arguments(settings: Settings, test: str | None) -> list[str]:
    """What a user would type. A test inside the matrix's `tests` replaces them, and any other is added."""
    paths = list(settings.tests)
    if test:
        file = PurePosixPath(test.partition("::")[0])
        paths = [test] if any(file.is_relative_to(entry) for entry in paths) else [*paths, test]
    workers = [] if settings.workers in ("0", "per-gpu") else ["-n", settings.workers]
    return [*workers, *paths, *settings.pytest_args]


def run_plain(locked: LockedCell, venv: Path, repository: Path, directory: Path, arguments: Sequence[str]) -> int:
    """Leave the code, `log.txt` and `junit.xml` in the directory, and return the last step's exit code."""
    settings, code = locked.cell.settings, directory / "code"
    if settings.command:
        raise TrialError("the matrix sets `command`, so there is no plain pytest run to compare it with")
    directory.mkdir(parents=True)
    git(directory, "clone", str(repository), str(code))
    network = Network.from_environment(repository).with_indexes(locked.cell.indexes)
    with (
        tempfile.TemporaryDirectory(dir=cache_directory("libraries")) as scratch,
        (directory / "log.txt").open("wb") as log,
    ):
        # Installers replace files instead of rewriting them, so hard links leave the shared environment unchanged.
        own = shutil.copytree(venv, Path(scratch, "env"), symlinks=True, copy_function=os.link)
        env = _environment(locked, own, network)
        installer_env = {**network.installer_variables(), "UV_PYTHON": f"{own}/bin/python", **env}
        pytest = ["python", "-m", "pytest", *arguments, f"--junitxml={directory / 'junit.xml'}"]
        steps = [(["bash", "-ec", command], code, installer_env) for command in list_install_commands(locked)]
        steps += [(["bash", "-ec", command], code, env) for command in settings.before]
        for argv, cwd, variables in [*steps, (pytest, code / settings.workdir, env)]:
            try:
                subprocess.run(
                    argv,
                    cwd=cwd,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    timeout=settings.timeout,
                    check=True,
                )
            except subprocess.CalledProcessError as error:
                return error.returncode
            except subprocess.TimeoutExpired:
                raise TrialError(f"the plain run took longer than the timeout of {settings.timeout:g}s") from None
    return 0


def _environment(locked: LockedCell, venv: Path, network: Network) -> dict[str, str]:
    patterns = (*_INHERITED, *locked.cell.settings.pass_env)
    env = {name: value for name, value in os.environ.items() if any(fnmatchcase(name, p) for p in patterns)}
    env |= network.proxies
    if network.certificates:
        env |= dict.fromkeys(CERTIFICATE_VARIABLES, str(network.certificates))
    if locked.cell.gpus == "0":
        env["CUDA_VISIBLE_DEVICES"] = ""
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        env["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]
    env |= {"LANG": "C.UTF-8", "LC_ALL": "C.UTF-8", "PIP_CONFIG_FILE": os.devnull}
    env["PATH"] = f"{venv}/bin{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    return {**env, **locked.cell.env}

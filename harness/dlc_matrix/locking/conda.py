"""Gets Python from conda-forge, which has every version since 3.6 and works on any Linux distribution."""

import shutil
import sys
from pathlib import Path

from dlc_matrix.errors import BuildError, HostError
from dlc_matrix.host.network import Network, mask_logins
from dlc_matrix.locking.model import Target
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.processes import run_process

PREFIX = "/opt/conda"
_SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
_NO_SUCH_PYTHON = 10  # This is the helper's exit code. It is repeated here because importing the helper loads rattler.


def find_newest_python(target: Target, network: Network, cancellation: Cancellation) -> str:
    return _run_helper(target, network, cancellation)


def unpack_python(
    target: Target, directory: Path, network: Network, cancellation: Cancellation, prefix: str = PREFIX
) -> None:
    """Install Python and uv into `directory`, configured to work after it has been moved to `prefix`."""
    _run_helper(target, network, cancellation, str(directory), prefix)
    # The metadata contains the channel's URL, which may have credentials, and paths of this machine.
    shutil.rmtree(directory / "conda-meta")


def _run_helper(target: Target, network: Network, cancellation: Cancellation, *destination: str) -> str:
    if target.platform not in _SUBDIRS:
        raise HostError(ReasonCode.WRONG_PROCESSOR, f"cells need x86_64 or aarch64, but this is {target.platform}")
    helper = [sys.executable, "-P", str(Path(__file__).with_name("conda_helper.py"))]
    finished = run_process(
        [*helper, _SUBDIRS[target.platform], target.glibc, target.python, *destination],
        cancellation,
        env={**network.host_environment(), "DLC_MATRIX_CHANNEL": network.conda_forge},
    )
    output = mask_logins(finished.output.strip())
    if finished.code == _NO_SUCH_PYTHON:
        raise BuildError(ReasonCode.NO_SUCH_PYTHON, f"conda-forge has no {target}; choose another python\n{output}")
    if finished.code:
        raise HostError(
            ReasonCode.NO_INDEX,
            f"could not get Python from conda-forge; check the network, or set indexes.conda-forge\n{output}",
        )
    return output.splitlines()[-1]

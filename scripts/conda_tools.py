"""Installs programs from conda-forge, as the harness reaches it. Usage: conda_tools.py FOLDER PACKAGE..."""

import asyncio
import os
import sys
from pathlib import Path

from dlc_matrix.host.network import Network

CHANNEL = "DLC_MATRIX_CHANNEL"


async def install(folder: str, *packages: str) -> None:
    import rattler

    records = await rattler.solve([os.environ[CHANNEL]], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, folder, show_progress=False)


if __name__ == "__main__":
    if CHANNEL not in os.environ:
        # Again, since rattler takes its certificates and proxies from the environment that it starts in.
        network = Network.from_environment(Path.cwd())
        env = {**network.host_environment(), CHANNEL: network.conda_forge}
        os.execve(sys.executable, [sys.executable, *sys.argv], env)
    asyncio.run(install(*sys.argv[1:]))
    os._exit(0)  # rattler's threads can still be calling into Python

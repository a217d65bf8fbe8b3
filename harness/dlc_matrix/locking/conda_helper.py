"""Finds or installs a conda-forge Python. A process of its own: rattler takes its certificates and proxies
from the environment, and cannot be interrupted.

Usage: conda_helper SUBDIR GLIBC PYTHON [FOLDER PREFIX], with the channel in $DLC_MATRIX_CHANNEL.
An empty PYTHON gives uv alone.
"""

import asyncio
import os
import sys

import rattler
from rattler.exceptions import SolverError

NO_SUCH_PYTHON = 10
# The installer that the image uses. It needs no Python itself.
UV = "uv >=0.9,<0.14"


async def _main(subdir: str, glibc: str, python: str, folder: str = "", prefix: str = "") -> None:
    system = {"__glibc": glibc, "__unix": "0", "__linux": "4.18"}
    records = await rattler.solve(
        [os.environ["DLC_MATRIX_CHANNEL"]],
        [f"python {python}.*", UV] if python else [UV],
        platforms=[rattler.Subdir(subdir), rattler.Subdir("noarch")],
        virtual_packages=[
            rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(v), rattler.BuildString("0"))
            for name, v in system.items()
        ],
    )
    if folder:
        await rattler.install(
            records,
            folder,
            platform=rattler.Subdir(subdir),
            show_progress=False,
            alternative_target_prefix=prefix,
        )
    version = next((record.version for record in records if record.name.normalized == "python"), "none")
    sys.stdout.write(f"\n{version}\n")


if __name__ == "__main__":
    status = 0
    try:
        asyncio.run(_main(*sys.argv[1:]))
    except Exception as error:
        sys.stdout.write(f"{error}\n")
        status = NO_SUCH_PYTHON if isinstance(error, SolverError) else 1
    sys.stdout.flush()
    os._exit(status)  # rattler's threads can still be calling into Python, which must not shut down under them

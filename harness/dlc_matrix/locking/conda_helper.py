"""Finds or installs a Python from conda-forge.

This runs as a separate process, because rattler reads certificates and proxies from the environment and cannot be
interrupted.

Usage: conda_helper SUBDIR GLIBC PYTHON [DIRECTORY PREFIX], with the channel's URL in $DLC_MATRIX_CHANNEL. If PYTHON is
empty, only uv is installed.
"""

import asyncio
import os
import sys

import rattler
from rattler.exceptions import SolverError

NO_SUCH_PYTHON = 10
# The installer that the image uses. It needs no Python itself.
UV = "uv >=0.9,<0.14"


async def _main(subdir: str, glibc: str, python: str, directory: str = "", prefix: str = "") -> None:
    system = {"__glibc": glibc, "__unix": "0", "__linux": "4.18"}
    records = await rattler.solve(
        [os.environ["DLC_MATRIX_CHANNEL"]],
        [f"python {python}.*", UV] if python else [UV],
        platforms=[rattler.Subdir(subdir), rattler.Subdir("noarch")],
        virtual_packages=[
            rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
            for name, version in system.items()
        ],
    )
    if directory:
        await rattler.install(
            records,
            directory,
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
    os._exit(status)  # Skip Python's shutdown, because rattler's threads may still be calling into the interpreter.

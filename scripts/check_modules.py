"""Check that the newest wheel of each package in modules.csv has the module that the table says it has."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.version import Version
from pypi_simple import PyPISimple
from remotezip import RemoteZip

from dlc_matrix.catalog.tables import read_table
from dlc_matrix.host.network import Network

_TIMEOUT = 60


def check(row: dict[str, str], network: Network) -> str | None:
    with PyPISimple(network.default_index) as index:
        index.s.verify = str(network.certificates) if network.certificates else True
        files = index.get_project_page(row["package"], _TIMEOUT).packages
        wheels = [file for file in files if file.package_type == "wheel" and not file.is_yanked]
        if not wheels:
            return f"{row['package']} has no wheel"
        newest = max(
            wheels, key=lambda file: (not Version(file.version or "0").is_prerelease, Version(file.version or "0"))
        )
        with RemoteZip(newest.url, session=index.s, timeout=_TIMEOUT, support_suffix_range=False) as wheel:
            modules = {name.partition("/")[0].partition(".")[0] for name in wheel.namelist()}
    return None if row["module"] in modules else f"{newest.filename} has no module {row['module']}"


def main() -> int:
    network = Network.from_environment(Path.cwd())
    with ThreadPoolExecutor(8) as pool:
        mistakes = list(filter(None, pool.map(lambda row: check(row, network), read_table("modules"))))
    print("\n".join([*mistakes, f"modules.csv: {len(mistakes)} of {len(read_table('modules'))} rows are wrong"]))
    return 1 if mistakes else 0


if __name__ == "__main__":
    sys.exit(main())

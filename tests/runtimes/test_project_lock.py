"""resolution = "locked", from a uv.lock that uv wrote to the versions that the tests import."""

import subprocess
import sys

import pytest

CHECKS = """
import addon, engine, steady

def test_versions():
    assert steady.__version__ == "1.0.0"
    assert addon.__version__ == engine.__version__
"""


@pytest.mark.parametrize("runtime", ["venv"])
def test_packages_keep_their_locked_versions_unless_an_axis_moves_them(repo, index):
    def release(version):
        index.add("engine", version, requires=[f"addon>={version}"])
        index.add("addon", version)
        index.add("steady", version)

    release("1.0.0")
    repo.write("pyproject.toml", '[project]\nname = "app"\nversion = "1"\ndependencies = ["engine", "steady"]')
    uv_lock = [sys.executable, "-m", "uv", "lock", "--no-config", "--default-index", index.url]
    subprocess.run([*uv_lock, "--python", sys.executable], cwd=repo.root, check=True)
    release("2.0.0")
    repo.write("test_it.py", CHECKS)
    tables = """
        [[matrix]]
        requirements = "pyproject.toml"
        resolution = "locked"
        packages = { engine = ["1.0.0", "latest"] }
    """
    repo.run(tables, UV_INDEX=index.url)
    same, moved = repo.results.values()
    assert (same["status"], moved["status"]) == ("passed", "passed")
    assert (same["versions"]["engine"], moved["versions"]["engine"]) == ("1.0.0", "2.0.0")
    assert "moved from" not in str(same)
    assert "moved from uv.lock: addon 1.0.0 to 2.0.0" in str(moved)

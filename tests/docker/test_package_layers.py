"""What a layer of packages contains."""

import subprocess

import pytest

from dlc_matrix.host.network import Network
from dlc_matrix.images.layer_build import build_layer
from dlc_matrix.images.layers import Layer
from dlc_matrix.util.concurrency import Cancellation

SITE = "/opt/conda/lib/python3.12/site-packages"


@pytest.fixture
def with_tool(repo, index, unique):
    """A function that gives the cell a unique package, with optional extra files and matrix settings."""

    def add(files=None, settings=""):
        index.add("tool", "1.0", files={"tool/unique.txt": unique, **(files or {})})
        repo.tables(f'[[matrix]]\npython = "3.12"\npackages = {{ tool = "1.0" }}\n{settings}')
        return {"PIP_EXTRA_INDEX_URL": index.url, "UV_INDEX": index.url}

    return add


def inside(image, *command):
    return subprocess.run(["docker", "run", "--rm", image, *command], capture_output=True, check=True).stdout


def test_scripts_run_and_only_the_commonly_imported_files_are_compiled(repo, with_tool, discard):
    files = {
        "tool/cli.py": "def main(): print('ran')",
        "tool/not_python.py": "print 'old'",
        "tool/tests/test_own.py": "",
        "transformers/models/auto/factory.py": "",
        "transformers/models/bert/modeling.py": "",
        "tool-1.0.dist-info/entry_points.txt": "[console_scripts]\ntool = tool.cli:main\n",
    }
    image = repo.cli("build", **with_tool(files)).stdout.split()[1]
    discard(image)
    output = inside(image, "sh", "-c", f"cd {SITE}; find tool transformers -name '*.pyc' -printf '%f\\n'; tool")
    assert {name.partition(".")[0] for name in output.decode().split()} - {"__init__"} == {"cli", "factory", "ran"}


def test_a_file_that_is_not_the_locked_one_fails_the_build(repo, with_tool, index):
    environment = with_tool()
    repo.cli("lock", **environment)
    index.add("tool", "1.0", files={"tool/swapped.py": ""})
    del index.pages["/simple/tool/"][0]
    repo.cli("run", "--locked", exits=1, **environment)
    assert repo.verdicts == {"py3.12": ("build-failed", "build-failed")}
    assert "Hash mismatch" in repo.results["py3.12"]["reason"]["message"]


@pytest.mark.slow
def test_a_bases_own_release_of_a_package_is_replaced(repo, with_tool, base, engine, unique, discard):
    own = f"dlc-matrix-test:{unique}"
    old = f"{SITE}/tool-0.1.dist-info"
    script = f"""
        mkdir -p {old} {SITE}/tool; touch {SITE}/tool/old.py
        printf 'Metadata-Version: 2.1\\nName: tool\\nVersion: 0.1\\n' > {old}/METADATA
        printf 'tool/old.py,,\\ntool-0.1.dist-info/METADATA,,\\ntool-0.1.dist-info/RECORD,,\\n' > {old}/RECORD
    """
    layer = Layer("setup", "", "setup", files={"setup.sh": script})
    build_layer(engine, layer, base, own, Network.from_environment(repo.root), Cancellation(), print)
    image = repo.cli("build", **with_tool(settings=f'base = "{own}"')).stdout.split()[1]
    discard(image)
    discard(own)
    assert b"old.py" not in inside(image, "ls", f"{SITE}/tool")

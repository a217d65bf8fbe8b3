"""A layer of wheels is assembled on the host if the result equals a Dockerfile build."""

import json
import subprocess

import pytest

from dlc_matrix.host.network import Network
from dlc_matrix.images.image import compute_tags
from dlc_matrix.images.layer_build import build_layer
from dlc_matrix.images.layers import Layer, plan_layers
from dlc_matrix.locking.resolver import UpdatePolicy
from dlc_matrix.matrix.selection import Selection
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.project import Project

# Bytecode embeds the time and path of its source, so only its name and its validity are compared.
DESCRIBE = """
import hashlib, json, os, struct, sys
found = {}
for folder, folders, files in os.walk("/opt"):
    for path in [folder, *(os.path.join(folder, name) for name in files)]:
        status, content = os.lstat(path), None
        if path.endswith(".pyc") and "site-packages" in path:
            source = os.path.join(folder, "..", os.path.basename(path).split(".")[0] + ".py")
            with open(path, "rb") as file:
                content = struct.unpack("<I", file.read(12)[8:])[0] == int(os.stat(source).st_mtime)
        elif os.path.isfile(path) and status.st_size < 10**6:
            with open(path, "rb") as file:
                content = hashlib.sha256(file.read()).hexdigest()
        found[path] = [oct(status.st_mode), status.st_uid, status.st_gid, content]
json.dump(found, sys.stdout)
"""
SITE = "/opt/conda/lib/python3.12/site-packages"


@pytest.fixture(autouse=True)
def loadable(engine):
    if not (engine.info.is_local and engine.info.can_add_layers):
        pytest.skip("this engine builds every layer from its Dockerfile")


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


def made_on_host(engine, image):
    return engine.api.history(image)[0]["CreatedBy"].startswith("uv pip install  #")


def test_a_layer_assembled_on_the_host_equals_the_dockerfile_build(
    repo, with_tool, engine, base, unique, discard, tmp_path, monkeypatch
):
    files = {
        "tool/cli.py": "def main(): print('ran', __file__)",
        "tool/not_python.py": "print 'old'",
        "tool/tests/test_own.py": "",
        f"tool/{'long' * 40}/größe.py": "",
        "tool/empty.txt": "",
        "transformers/models/__init__.py": "",
        "transformers/models/auto/factory.py": "",
        "transformers/models/bert/modeling.py": "",
        "tool-1.0.dist-info/entry_points.txt": "[console_scripts]\ntool = tool.cli:main\n",
        "tool-1.0.data/scripts/by-python": "#!python\nprint('script')\n",
        "tool-1.0.data/scripts/by-shell": "#!/bin/sh\necho shell\n",
        "tool-1.0.data/data/share/tool/note.txt": "data",
    }
    environment = with_tool(files)
    cache = tmp_path / "a cache"  # uv writes another kind of script for a path with a space
    image = repo.cli("build", **environment, DLC_MATRIX_CACHE=str(cache)).stdout.split()[1]
    discard(image)
    assert made_on_host(engine, image)
    assert not list((cache / "sessions").iterdir())

    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    plan = Project(repo.root / "matrix.toml", Cancellation()).plan(Selection(), UpdatePolicy.NOTHING)
    layers = plan_layers(plan.locker.lock(plan.cells[0]))
    below, reference = compute_tags(layers, engine.inspect_image(base).content_id)[-2], f"dlc-matrix-test:{unique}"
    discard(reference)
    build_layer(engine, layers[-1], below, reference, Network.from_environment(repo.root), Cancellation(), print)

    ours, theirs = (json.loads(inside(one, "python", "-B", "-c", DESCRIBE)) for one in (image, reference))
    theirs.pop("/opt/conda/.lock", None)
    assert ours == theirs
    assert ours[f"{SITE}/tool/__pycache__/cli.cpython-312.pyc"][-1] is True
    settings = [engine.api.inspect_image(one)["Config"] for one in (image, reference)]
    for key in ("Env", "Cmd", "Entrypoint", "User", "WorkingDir", "Labels"):
        assert settings[0].get(key) == settings[1].get(key)
    said = inside(
        image, "sh", "-c", f"tool; by-python; by-shell; grep -rl {tmp_path.name} /opt/conda/bin {SITE} || true"
    )
    assert said.decode().split() == ["ran", f"{SITE}/tool/cli.py", "script", "shell"]


@pytest.mark.slow
def test_a_wheel_with_c_headers_is_left_to_the_dockerfile(repo, with_tool, engine, discard):
    image = repo.cli("build", **with_tool({"tool-1.0.data/headers/tool.h": "int f();"})).stdout.split()[1]
    discard(image)
    assert inside(image, "cat", "/opt/conda/include/python3.12/tool/tool.h") == b"int f();"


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
    assert not made_on_host(engine, image)
    assert b"old.py" not in inside(image, "ls", f"{SITE}/tool")

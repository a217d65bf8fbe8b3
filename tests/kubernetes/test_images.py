"""A runner with no Docker socket."""

import json
import shutil
import subprocess
import tomllib
import uuid

import pytest

from dlc_matrix.errors import HostError
from dlc_matrix.images.registry import RegistryClient
from support.cluster import REGISTRY
from support.index import closed_port
from support.project import CHECKOUT
from support.registry import Registry


def test_a_runner_without_docker_uses_the_image_that_an_earlier_build_pushed(repo, built, base, no_engine):
    registry = f"{REGISTRY}/{uuid.uuid4().hex}"
    tables = f"""
        [defaults]
        registry = "{registry}"
        [[matrix]]
        name = "own"
        base = "{base}"
        [[matrix]]
        name = "existing"
        image = "{built.image}"
        setup = "touch /made"
        command = "test -e /made"
    """
    repo.matrix(tables)
    repo.cli("run", "--runtime", "kubernetes", exits=3, **no_engine)
    assert set(repo.verdicts.values()) == {("not-run", "no-image")}
    assert "run `dlc-matrix build own` on an " in repo.results["own"]["reason"]["message"]

    images = dict(line.split() for line in repo.cli("build").stdout.splitlines())
    repo.cli("run", "--runtime", "kubernetes", **no_engine)
    assert {cell: (result["status"], result["image"]) for cell, result in repo.results.items()} == {
        cell: ("passed", image) for cell, image in images.items()
    }


def test_an_existing_image_with_nothing_to_add_is_pulled_by_its_digest(repo, built, no_engine):
    published = f"{REGISTRY}/theirs:1"
    subprocess.run(["docker", "tag", built.image, published], check=True)
    try:
        repo.matrix(f'[[matrix]]\nname = "one"\nimage = "{published}"\nregistry = "{REGISTRY}"')
        subprocess.run(["docker", "push", published], check=True)
        repo.cli("build")
    finally:
        subprocess.run(["docker", "rmi", published], check=True)
    repo.cli("run", "--runtime", "kubernetes", **no_engine)
    [result] = repo.results.values()
    [job] = json.loads(repo.cli("manifests").stdout)["items"]
    assert job["spec"]["template"]["spec"]["containers"][0]["image"] == f"{published}@{result['digest']}"


def test_the_oldest_python_runs_in_a_pod(repo):
    repo.write("test_it.py", "import sys\ndef test_old(): assert sys.version_info[:2] == (3, 6)")
    repo.run("[[matrix]]\npython = 3.6")
    assert [*repo.verdicts.values()] == [("passed", "passed")]


def test_a_registry_is_read_with_the_login_of_docker(tmp_path, monkeypatch, unavailable):
    if not shutil.which("docker-registry"):
        unavailable("needs the docker-registry program")
    with Registry(tmp_path / "registry") as registry:
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        with pytest.raises(HostError, match="401"):
            RegistryClient(f"{registry.address}/cells", None).contains("tag")
        monkeypatch.setenv("DOCKER_CONFIG", registry.login["DOCKER_CONFIG"])
        assert not RegistryClient(f"{registry.address}/cells", None).contains("tag")


def test_a_failed_pull_ends_the_cell(repo, no_engine):
    """The runner cannot read the registry, so it is the node that finds out."""
    tables = f"""
        [[matrix]]
        name = "absent"
        registry = "{REGISTRY}/empty"
        [[matrix]]
        name = "down"
        registry = "127.0.0.1:{closed_port()}"
        kubernetes.start-timeout = "15s"
    """
    repo.matrix(tables)
    repo.cli("lock")
    # Plain HTTP goes to a proxy that is down. kubectl speaks HTTPS.
    unreadable = {"http_proxy": f"http://127.0.0.1:{closed_port()}", "no_proxy": "", "NO_PROXY": ""}
    repo.cli("run", "--runtime", "kubernetes", exits=3, **no_engine, **unreadable)
    assert repo.verdicts == {"absent": ("not-run", "no-image"), "down": ("not-run", "pod-not-started")}
    assert "the node finds no" in repo.results["absent"]["reason"]["message"]
    assert "connection refused" in repo.results["down"]["reason"]["message"]


# Gives the pod the node's registry under the name that it has everywhere else.
FORWARD = """
import asyncio, sys

async def copy(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()

async def serve(reader, writer):
    far_reader, far_writer = await asyncio.open_connection("10.244.0.1", sys.argv[1])
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

async def main():
    await (await asyncio.start_server(serve, "127.0.0.1", sys.argv[1])).serve_forever()

asyncio.run(main())
"""


def test_a_runner_that_is_a_pod_uses_its_own_account(repo, base):
    repo.write("inner/matrix.toml", f'[[matrix]]\nname = "inner"\nbase = "{base}"\nregistry = "{REGISTRY}"')
    repo.write("inner/test_it.py", "def test_ok(): pass")
    shutil.copy(repo.root / "matrix.lock", repo.root / "inner")
    repo.cli("build", "-f", "inner/matrix.toml")
    repo.write("forward.py", FORWARD)
    shutil.copy(shutil.which("kubectl"), repo.root)
    wheel = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    (repo.root / "tool").mkdir()
    parts = ["pyproject.toml", "README.md", "LICENSE", *wheel["packages"], *wheel["force-include"]]
    subprocess.run(["cp", "--recursive", "--parents", *parts, repo.root / "tool"], cwd=CHECKOUT, check=True)
    inner = "PATH=$PWD:$PATH dlc-matrix run --runtime kubernetes --locked -f inner/matrix.toml"
    tables = f"""
        [[matrix]]
        name = "runner"
        project = "tool"
        kubernetes.service-account = "dlc-matrix"
        command = "python forward.py {REGISTRY.partition(":")[2]} & {inner}"
    """
    repo.run(tables)
    assert "passed inner: 1 passed" in repo.log("runner")

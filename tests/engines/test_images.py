"""Building, sharing and identifying images, which each engine and image store does in its own way."""

import contextlib
import os
import re
import signal
import tarfile
import time
from pathlib import Path

import pytest

from dlc_matrix.engines import docker_system
from dlc_matrix.engines.connection import connect_engine
from support.engine import CONTAINER, TEST_ENGINE, needs_loopback


def test_an_image_has_the_same_content_id_on_every_engine(engine, tmp_path):
    with tarfile.open(tmp_path / "root.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        archive.addfile(tarfile.TarInfo("empty"))
    for name, value in (("one", "1"), ("again", "1"), ("other", "2")):
        engine.import_image(tmp_path / "root.tar", f"content:{name}", [f"ENV A={value}"])
    one, again, other = (engine.inspect_image(f"content:{name}") for name in ("one", "again", "other"))
    assert one.id != again.id
    assert one.content_id == again.content_id != other.content_id
    assert one.content_id == "b51f79f5e60b0fc50283b572a6cc4635befe3286ea270c08d138ff233ef3db53"


def test_a_base_that_is_rebuilt_unchanged_keeps_the_layers_on_it(repo, built, base, client, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {base}\n")
    client("build", "--tag", "rebuilt:1", tmp_path)
    repo.matrix('[[matrix]]\nbase = "rebuilt:1"')
    assert repo.cli("build").stdout.split()[1] == built.image


def test_a_failed_step_is_reported_by_its_own_output(repo):
    repo.tables('[[matrix]]\nname = "a"\nsetup = "echo error: no such tool; exit 1"')
    repo.cli("run", exits=1)
    assert repo.verdicts["a"][1] == "build-failed"
    assert repo.results["a"]["reason"]["message"].splitlines()[0].endswith("did not build: error: no such tool")


@pytest.mark.xfail(TEST_ENGINE == "podman-rootless", reason="Podman's service finishes the step", strict=True)
def test_a_cancelled_build_leaves_no_container(repo, client, unique):
    repo.tables(f'[[matrix]]\nsetup = "touch /{unique}; sleep 598"')
    process = repo.start("build")
    while not find_processes(b"sleep\x00598"):
        assert process.poll() is None, process.communicate()
        time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert process.returncode == 130
    deadline = time.monotonic() + 30
    while find_processes(b"sleep\x00598") and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not find_processes(b"sleep\x00598")
    assert client("ps", "--all", "--quiet", *(["--external"] if CONTAINER == "podman" else [])) == ""


def find_processes(start):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += [path] if path.read_bytes().startswith(start) else []
    return found


@needs_loopback
class TestWithRegistry:
    def test_a_pushed_image_is_pulled_instead_of_built(self, repo, engine, registry, unique):
        repo.tables(f'[[matrix]]\nname = "a"\nregistry = "{registry.address}/cells"\nsetup = "echo {unique}"')
        nobody = repo.cli("build", exits=3, DOCKER_CONFIG=repo.root)
        assert f"{CONTAINER} login" in nobody.stdout + nobody.stderr
        image = repo.cli("build", **registry.login).stdout.split()[1]
        content = engine.inspect_image(image).content_id
        engine.remove_image(image)
        assert "pull" in repo.cli("run", **registry.login).stderr
        assert engine.inspect_image(image).content_id == content

    def test_only_a_pushed_image_is_given_to_a_cluster(self, project, built, client, registry, monkeypatch):
        monkeypatch.setenv("DOCKER_CONFIG", registry.login["DOCKER_CONFIG"])
        name = f"{registry.address}/mine:1"
        client("tag", built.image, name)
        project.matrix(f'[[matrix]]\nimage = "{name}"\nregistry = "{registry.address}/cells"')
        project.cli("build")
        refused = project.cli("manifests", exits=3)
        assert "only on this machine's engine" in refused.stdout + refused.stderr
        client("push", name)
        client("pull", name)  # Podman learns the digest only from a pull.
        project.cli("build")
        digest = re.search(rf"{registry.address}/mine\S*@(sha256:\w+)", project.cli("manifests").stdout)[1]
        connect_engine().check_remote_image(f"{registry.address}/mine@{digest}")
        client("rmi", name)


def test_free_space_is_measured_where_the_layers_are(engine, base, monkeypatch):
    if TEST_ENGINE == "docker-containerd":
        state = Path(os.environ["DOCKER_HOST"].removeprefix("unix://")).parent
        monkeypatch.setattr(docker_system, "CONTAINERD_CONFIG", state / "containerd.toml")
    directory = connect_engine().info.storage_directory
    patterns = ("overlay*/*/diff/etc/debian_version", "*.overlayfs/snapshots/*/fs/etc/debian_version")
    assert [path for pattern in patterns for path in directory.glob(pattern)]

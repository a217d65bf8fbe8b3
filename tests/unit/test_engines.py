"""How each set-up of an engine is recognised and used. The real ones are tested by `scripts/tox -e engines`."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from docker.errors import APIError

from dlc_matrix.engines import connection, docker_cli, docker_system, nvidia
from dlc_matrix.engines.credentials import load_login
from dlc_matrix.engines.docker import DockerEngine
from dlc_matrix.engines.docker_cache import select_records
from dlc_matrix.engines.errors import EngineUnavailableError, GpuStartError, NoGpuSupportError, RequestRefusedError
from dlc_matrix.engines.model import BuildRequest, ContainerRequest
from dlc_matrix.engines.podman_cli import PodmanClient, qualify
from dlc_matrix.host.network import Network
from dlc_matrix.images.layer_build import build_layer
from dlc_matrix.images.layers import Layer
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows import doctor

CONTAINERD = {"Driver": "overlayfs", "DriverStatus": [["driver-type", "io.containerd.snapshotter.v1"]]}
ROOTLESS = {"SecurityOptions": ["name=seccomp,profile=builtin", "name=rootless"]}
SNAP = {"DockerRootDir": "/var/snap/docker/common/var-lib-docker"}
RUNTIME = {"Runtimes": {"runc": {}, "nvidia": {}}}


def cdi(*names):
    return {"DiscoveredDevices": [{"Source": "cdi", "ID": f"nvidia.com/gpu={name}"} for name in names]}


def make_engine(*settings, **methods):
    system = {"ServerVersion": "28.5.2", "Architecture": "x86_64", "DockerRootDir": "/data", "Driver": "overlay2"}
    for more in settings:
        system |= more
    return DockerEngine(SimpleNamespace(base_url="http+docker://localhost", **methods), system)


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """A function that puts a script on an otherwise empty PATH."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def install(name, script=""):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("installed", "chosen"),
    [
        ({}, "docker"),
        ({"podman": ""}, "podman"),
        ({"podman": "", "docker": ""}, "docker"),
        ({"podman": "", "docker": 'exec /usr/bin/podman "$@"'}, "podman"),
    ],
)
def test_podman_is_the_default_only_without_docker(programs, monkeypatch, tmp_path, installed, chosen):
    monkeypatch.delenv("DOCKER_HOST")
    monkeypatch.delenv("CONTAINER_HOST")
    monkeypatch.setattr(connection, "DOCKER_SOCKET", tmp_path / "docker.sock")
    for name, script in installed.items():
        programs(name, script)
    assert connection.choose_default_engine() == chosen
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    assert connection.choose_default_engine() == "docker"


def test_a_podman_that_is_missing_or_cannot_start_says_why(programs, monkeypatch):
    monkeypatch.delenv("CONTAINER_HOST")
    with pytest.raises(EngineUnavailableError, match="no podman command"):
        connection.connect_engine("podman")
    programs("podman", "echo Error: no subuid ranges found >&2; exit 125")
    programs("rm", 'exec /bin/rm "$@"')
    with pytest.raises(EngineUnavailableError, match=r"(?s)cannot start.*no subuid ranges found"):
        connection.connect_engine("podman")


@pytest.mark.parametrize(
    ("reference", "qualified"),
    [
        ("ubuntu:22.04", "docker.io/library/ubuntu:22.04"),
        ("nvidia/cuda:12.8.1-base", "docker.io/nvidia/cuda:12.8.1-base"),
        ("ghcr.io/team/cells:1", "ghcr.io/team/cells:1"),
        ("localhost/mine", "localhost/mine"),
        ("registry:5000/mine", "registry:5000/mine"),
    ],
)
def test_podman_is_sent_to_the_registry_that_docker_would_use(reference, qualified):
    assert qualify(reference) == qualified


def test_a_login_of_podman_is_found(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"auths": {}}')
    (tmp_path / "auth.json").write_text(json.dumps({"auths": {"registry.invalid": {"auth": "bWU6c2VjcmV0"}}}))
    for name, value in {"DOCKER_CONFIG": tmp_path, "REGISTRY_AUTH_FILE": tmp_path / "auth.json"}.items():
        monkeypatch.setenv(name, str(value))
    assert load_login("registry.invalid").basic == ("me", "secret")


@pytest.mark.parametrize(
    ("address", "config", "expected"),
    [
        ("/run/containerd/containerd.sock", 'disabled_plugins = ["cri"]', "/var/lib/containerd"),
        ("/run/containerd/containerd.sock", 'root = "/mnt/images"', "/mnt/images"),
        ("/var/run/docker/containerd/containerd.sock", 'root = "/mnt/images"', "/data"),
    ],
)
def test_the_containerd_store_is_measured_under_the_root_of_containerd(
    tmp_path, monkeypatch, address, config, expected
):
    (tmp_path / "config.toml").write_text(config)
    monkeypatch.setattr(docker_system, "CONTAINERD_CONFIG", tmp_path / "config.toml")
    assert make_engine({"Containerd": {"Address": address}}).info.storage_directory == Path("/data")
    info = make_engine(CONTAINERD, {"Containerd": {"Address": address}}).info
    assert (info.storage_directory, info.disk_factor > 1) == (Path(expected), True)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ([], "--gpus device=GPU-a"),
        ([cdi("0", "GPU-a", "all")], "--device nvidia.com/gpu=GPU-a"),
        ([RUNTIME, cdi("0", "all")], "--gpus device=GPU-a"),
        ([SNAP, RUNTIME], "--runtime nvidia --gpus device=GPU-a"),
        ([SNAP, RUNTIME, cdi("GPU-a")], "--device nvidia.com/gpu=GPU-a"),
    ],
)
def test_gpus_are_requested_in_the_way_that_the_engine_offers_them(settings, options):
    command = make_engine(*settings).format_run_command(ContainerRequest("image", "sh", gpus=("GPU-a",)))
    assert " ".join(command) == f"docker run --rm {options} --entrypoint sh image"


def test_the_cdi_devices_of_an_older_docker_are_read_from_its_directories(tmp_path):
    (tmp_path / "broken.yaml").write_text("kind: [")
    (tmp_path / "other.yaml").write_text("{kind: amd.com/gpu, devices: [{name: '1'}]}")
    (tmp_path / "nvidia.json").write_text('{"kind": "nvidia.com/gpu", "devices": [{"name": "GPU-a"}]}')
    assert make_engine({"ServerVersion": "27.5.1", "CDISpecDirs": [str(tmp_path)]}).info.cdi_gpus == {"GPU-a"}
    assert make_engine({"ServerVersion": "27.5.1", "CDISpecDirs": []}).info.cdi_gpus == set()


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ('could not select device driver "" with capabilities: [[gpu]]', NoGpuSupportError),
        ("failed to discover GPU vendor from CDI: no known GPU vendor found", NoGpuSupportError),
        ("AMD CDI spec not found", NoGpuSupportError),
        ("CDI device injection failed: unresolvable CDI devices nvidia.com/gpu=GPU-a", GpuStartError),
    ],
)
def test_an_engine_without_gpu_support_is_told_from_one_whose_gpu_fails(message, expected):
    def start(name):
        raise APIError("", explanation=message)

    with pytest.raises(GpuStartError) as raised:
        make_engine(start=start).start("name")
    assert raised.type is expected


@pytest.mark.parametrize(
    ("settings", "summary", "toolkit"),
    [
        ([], "ok .* with overlay2$", "fault .*`sudo nvidia-ctk runtime configure --runtime=docker`"),
        ([CONTAINERD, RUNTIME], "ok .* with the containerd image store$", "ok .*runtime hook"),
        ([cdi("GPU-a")], "ok", "ok .*CDI"),
        ([cdi("0", "all")], "ok", "fault .*no device named GPU-a; run `sudo nvidia-ctk cdi generate"),
        ([ROOTLESS], "ok .*, rootless,", r"fault .*HOME/\.config/docker/daemon\.json.*no-cgroups.*systemctl --user"),
        ([ROOTLESS, RUNTIME], "ok", "fault .*cannot change cgroups.*no-cgroups"),
        ([SNAP, RUNTIME, cdi("0", "all")], "warning .*from the snap.*home directory; ", "fault .*strategy=uuid"),
        ([{"OperatingSystem": "Ubuntu Core 22"}, RUNTIME], "warning .*from the snap", "ok .*snap's nvidia runtime"),
    ],
)
def test_doctor_recognises_each_setup(project, programs, gpus, tmp_path, monkeypatch, settings, summary, toolkit):
    gpus(1, uuid="GPU-a")
    programs("nvidia-cdi-hook")  # Without a CDI specification, this gives no GPU.
    (tmp_path / "toolkit.toml").write_text("[nvidia-container-cli]\n#no-cgroups = false")
    monkeypatch.setattr(nvidia, "TOOLKIT_CONFIG", tmp_path / "toolkit.toml")
    monkeypatch.setattr(doctor, "connect_engine", lambda name: make_engine(*settings))
    others = ("builder", "driver", "gpus", "disk", "index", "pytorch-index", "conda-forge", "registry")
    needs = doctor.HostNeeds(unneeded=dict.fromkeys(others, ""), engine="docker")
    findings = doctor.examine(Network.from_environment(project.root), needs, Cancellation())
    found = {finding.check: f"{finding.level} {finding.message}" for finding in findings}
    assert re.match(summary, found["engine"])
    assert re.match(toolkit, found["toolkit"])


def test_the_snap_is_given_only_files_that_it_can_read(programs, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    programs("docker", f'printf "%s\\n" "$@" > {tmp_path}/arguments; echo --secret')
    docker_cli.find_buildkit_client.cache_clear()
    layer, network = Layer("system", "tools", "system", {"PACKAGES": "git"}), Network.from_environment(tmp_path)
    try:
        build_layer(make_engine(SNAP), layer, "base", "tag", network, Cancellation(), lambda line: None)
    finally:
        docker_cli.find_buildkit_client.cache_clear()
    paths = re.findall(r"(?:^|src=)(/.*)", (tmp_path / "arguments").read_text(), re.M)
    assert len(paths) >= 4  # the Dockerfile, the context and the secrets
    assert all(path.startswith(f"{tmp_path}/snap/docker/common/") for path in paths)


def record(name, description, created, last_used=None, **fields):
    kind = "source.local" if description.startswith("local source") else "regular"
    times = [f"2026-01-01T00:00:{second:02}.123456789Z" for second in (created, last_used or created)]
    values = {"ID": name, "Type": kind, "Description": description, "InUse": False, "UsageCount": 1}
    return {**values, "CreatedAt": times[0], "LastUsedAt": times[1], **fields}


def test_the_build_cache_includes_parents_and_contexts_but_nothing_of_other_builds():
    records = [
        record("context", "local source for context", 1, 5),
        record("base", "from local", 2),
        record("step", "mount / from exec own", 4, 50, **{" Parents": ["base"]}),
        record("reused context", "local source for context", 1, 5, UsageCount=2),
        record("other context", "local source for context", 10, 15),
        record("other step", "mount / from exec make", 12),
        record("concurrent step", "mount / from exec own", 13),
    ]
    assert sorted(select_records(records, re.compile("own"))) == ["base", "concurrent step", "context", "step"]


@pytest.mark.parametrize(
    "stage",
    [
        "error running container: from /usr/bin/runc creating container for [/bin/sh -c true]",
        'Error: building at STEP "RUN --mount=type=bind,target=/a,rw true": resolving mountpoints for container "54"',
    ],
)
def test_a_build_step_that_podman_cannot_start_is_not_blamed_on_the_layer(programs, tmp_path, stage):
    error = f"{stage}: not permitted"
    programs("podman", f"echo '{error}'; exit 125")
    request = BuildRequest(tmp_path / "Dockerfile", tmp_path, "tag", {}, {}, {})
    with pytest.raises(RequestRefusedError, match="could not start: not permitted"):
        PodmanClient(None).build(request, Cancellation(), lambda line: None)


def test_on_wsl2_a_container_gets_every_gpu_and_cuda_hides_the_others():
    info = make_engine(cdi("all"), {"KernelVersion": "6.6.87.2-microsoft-standard-WSL2"}).info
    request = ContainerRequest("image", "python", gpus=("GPU-b",))
    adapted = nvidia.adapt_to_wsl(info, request)
    assert nvidia.choose_cdi_devices(info, adapted) == ["nvidia.com/gpu=all"]
    assert adapted.environment["CUDA_VISIBLE_DEVICES"] == "GPU-b"
    assert "CDI" in nvidia.check_gpu_support(info, ["GPU-a", "GPU-b"])
    assert not nvidia.adapt_to_wsl(info, ContainerRequest("image", "python")).gpus
    assert nvidia.adapt_to_wsl(make_engine(cdi("all")).info, request) == request

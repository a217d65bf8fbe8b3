"""Kubernetes tests that need no cluster: settings, manifests, and parsing nodes and pod statuses."""

import re
from pathlib import Path

import pytest

from dlc_matrix.errors import HostError, MatrixError
from dlc_matrix.host.network import Network
from dlc_matrix.images.publishing import describe_locked_image
from dlc_matrix.locking.model import LockedCell, Target
from dlc_matrix.runtimes.base import Job, Placement, WorkerLost
from dlc_matrix.runtimes.kubernetes.cluster import JobState
from dlc_matrix.runtimes.kubernetes.kubectl import classify_error
from dlc_matrix.runtimes.kubernetes.manifests import build_job_manifest, make_job_name
from dlc_matrix.runtimes.kubernetes.placement import PRODUCT, choose_placement
from dlc_matrix.runtimes.kubernetes.states import find_wait_reason, require_alive
from support.matrices import only_cell


def job_of(text="", gpus=0):
    cell = only_cell(f'registry = "registry.invalid/cells"\n{text}')
    locked = LockedCell(cell, Target("x86_64", "2.35", "3.12.4"), "ubuntu22.04", "cpu", ())
    return Job(
        describe_locked_image(locked), (), Path(), (), Network.from_environment(Path()), placement=Placement(gpus)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('runtime-clas = "nvidia"', 'did you mean "runtime-class"'),
        ('labels = { kueue.x = "q" }', "put quotes around a name that has dots"),
        ('labels = { team = "two words" }', "a label's value"),
        ('labels = { "dlc-matrix/run" = "x" }', "which is reserved"),
        ('tolerations = "gpu:Never"', "NoSchedule"),
        ('volumes = "/data:/data"', "claim:/cell-path"),
        ("requests = { gpu = 1 }", "set gpus"),
        ("requests = { memory = 16 }", "a size such as"),
        ('gpu-models = { T4 = "Tesla-T4" }', "a node's label with its value"),
        ("queue-timeout = 5", "a duration"),
    ],
)
def test_an_error_in_the_kubernetes_table_is_reported(text, message):
    with pytest.raises(MatrixError, match=re.escape(message)):
        only_cell(f"[matrix.kubernetes]\n{text}")


@pytest.mark.parametrize("cell_id", ["", "py3.12_A", "x" * 43 + "." + "y" * 200])
def test_job_names_are_valid_pod_names(cell_id):
    assert re.fullmatch("[a-z0-9]+(-[a-z0-9]+)*", name := make_job_name(cell_id, "0123abcd"))
    assert len(f"{name}-abcde") <= 63


@pytest.mark.parametrize("gpus", [0, 2])
def test_a_container_sees_only_the_gpus_that_it_asks_for(gpus, monkeypatch):
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "all")
    job = job_of('pass-env = "NVIDIA_VISIBLE_DEVICES"\nmemory = "1g"', gpus)
    pod = build_job_manifest(job, "name", "run")["spec"]["template"]["spec"]
    visible = [
        [v for v in container["env"] if v["name"] == "NVIDIA_VISIBLE_DEVICES"] for container in pod["containers"]
    ]
    none = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    assert visible == [[] if gpus else none, none]
    assert pod["containers"][0]["resources"]["limits"] == {
        "memory": str(2**30),
        **({"nvidia.com/gpu": "2"} if gpus else {}),
    }
    assert ("tolerations" in pod) == bool(gpus)


def nodes():
    cards = {"NVIDIA-A10G": 4, "NVIDIA-A100-SXM4-80GB": 8, "NVIDIA-A100-PCIE-40GB": 2}
    return [
        {
            "metadata": {"labels": {PRODUCT: name, "kubernetes.io/arch": "amd64", "pool": name[-2:]}},
            "status": {"allocatable": {"nvidia.com/gpu": str(count)}},
        }
        for name, count in cards.items()
    ]


def denied():
    raise classify_error('Error from server (Forbidden): nodes is forbidden: User "ci" cannot list resource "nodes"')


@pytest.mark.parametrize(
    ("text", "look", "placement"),
    [
        ('gpu-model = "A10"', nodes, Placement(1, {PRODUCT: ("NVIDIA-A10G",)})),
        ('gpu-model = "A100"', nodes, Placement(1, {PRODUCT: ("NVIDIA-A100-PCIE-40GB", "NVIDIA-A100-SXM4-80GB")})),
        ('gpus = "all"', nodes, Placement(8)),
        ('gpus = "all"\nkubernetes.node-selector.pool = "0G"', nodes, Placement(4)),
        ('gpus = 16\nwithout-gpu = "cpu"', nodes, Placement(8)),
        ("gpus = 16", nodes, Placement(16)),
        ('gpus = 2\nwithout-gpu = "skip"', denied, Placement(2)),
        (
            'gpu-model = "RTX 4090"\nkubernetes.gpu-models.RTX-4090 = "card=ada"',
            denied,
            Placement(1, {"card": ("ada",)}),
        ),
    ],
)
def test_placement_follows_the_gpus_of_the_nodes(text, look, placement):
    assert choose_placement(only_cell(f'platform = "x86_64"\n{text}'), look)[0] == placement


@pytest.mark.parametrize(
    ("text", "look", "code"),
    [
        ('gpu-model = "T4"', nodes, "no-gpu"),
        ('gpus = 9\nwithout-gpu = "skip"', nodes, "skipped-without-gpu"),
        ('gpu-model = "T4"', denied, "cluster-refused"),
    ],
)
def test_a_cell_that_no_node_can_run_is_rejected(text, look, code):
    with pytest.raises(HostError) as raised:
        choose_placement(only_cell(text), look)
    assert raised.value.code == code


def tainted(effect, key="team", value="vision"):
    return {"spec": {"taints": [{"key": key, "value": value, "effect": effect}]}}


@pytest.mark.parametrize(
    ("large_node", "tolerations", "gpus"),
    [
        ({"spec": {"unschedulable": True}}, [], 2),
        ({"conditions": [{"type": "Ready", "status": "Unknown"}]}, [], 2),
        ({"conditions": [{"type": "Ready", "status": "True"}, {"type": "DiskPressure", "status": "False"}]}, [], 8),
        (tainted("NoSchedule"), [], 2),
        (tainted("NoSchedule"), ["team=speech"], 2),
        (tainted("NoExecute"), ["team=vision:NoSchedule"], 2),
        (tainted("NoExecute"), ["team"], 8),
        (tainted("NoSchedule"), ["team=vision:NoSchedule"], 8),
        (tainted("PreferNoSchedule"), [], 8),
        (tainted("NoSchedule", "nvidia.com/gpu", "present"), [], 8),
    ],
)
def test_all_gpus_counts_only_nodes_that_would_take_the_pod(large_node, tolerations, gpus):
    _, large, small = nodes()
    large["spec"] = large_node.get("spec", {})
    large["status"]["conditions"] = large_node.get("conditions", [])
    cell = only_cell(f'platform = "x86_64"\ngpus = "all"\nkubernetes.tolerations = {tolerations}')
    assert choose_placement(cell, lambda: [large, small])[0].gpus == gpus


def sight_of(state, **status):
    statuses = [{"name": "cell", "state": state}, {"name": "courier", "state": {"running": {}}}]
    pod = {"metadata": {}, "spec": {"nodeName": "node"}, "status": {"containerStatuses": statuses, **status}}
    return JobState({"metadata": {}, "spec": {}, "status": {}}, pod)


@pytest.mark.parametrize(
    ("state", "code"),
    [
        ({"waiting": {"reason": "ErrImagePull", "message": "unexpected status code: 401 Unauthorized"}}, "no-registry"),
        (
            {"terminated": {"reason": "StartError", "exitCode": 128, "message": "nvidia-container-cli: …"}},
            "gpu-unusable",
        ),
        ({"terminated": {"reason": "OOMKilled", "exitCode": 137}}, "pod-not-started"),
    ],
)
def test_a_pod_that_will_never_start_is_not_waited_for(state, code):
    with pytest.raises(HostError) as raised:
        find_wait_reason(job_of(gpus=1), sight_of(state), lambda subject: "")
    assert raised.value.code == code


def test_a_kill_by_the_node_is_not_reported_as_a_crash():
    killed = {"terminated": {"reason": "Error", "exitCode": 137}}
    require_alive(sight_of(killed))
    with pytest.raises(WorkerLost, match="low on resource"):
        require_alive(sight_of(killed, phase="Failed", reason="Evicted", message="The node was low on resource"))


def test_a_queued_job_is_waited_for():
    held = JobState({"metadata": {}, "spec": {"suspend": True}, "status": {}}, None)
    assert "queue" in find_wait_reason(job_of(), held, lambda subject: "").why


def test_unsupported_settings_are_reported_before_locking(project, tmp_path):
    project.matrix(
        """
        [[matrix]]
        name = "no-registry"
        [[matrix]]
        name = "mounts"
        registry = "registry.invalid/cells"
        mounts = ".:/data"
        [[matrix]]
        name = "no-kubectl"
        registry = "registry.invalid/cells"
        """
    )
    project.cli("run", "--runtime", "kubernetes", exits=3, PATH=str(tmp_path))
    fixes = ("set registry", "kubernetes.volumes", "no kubectl on PATH")
    for result, fix in zip(project.results.values(), fixes, strict=True):
        assert (result["status"], fix in result["reason"]["message"]) == ("not-run", True)

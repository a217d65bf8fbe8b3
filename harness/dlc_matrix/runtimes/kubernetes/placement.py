"""Decides which nodes a cell may run on and how many GPUs it requests. The nodes are listed only if necessary."""

from collections.abc import Callable, Mapping

from dlc_matrix.errors import HostError
from dlc_matrix.host.architecture import DEBIAN_ARCHITECTURES, host_architecture
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.matrix.kubernetes import normalize_gpu_model
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.base import Placement
from dlc_matrix.runtimes.kubernetes.kubectl import Object
from dlc_matrix.runtimes.kubernetes.manifests import ARCHITECTURE, GPU, GPU_TOLERATION
from dlc_matrix.scheduling.gpus import matches_model
from dlc_matrix.scheduling.leases import decide_gpu_count

# NVIDIA's feature discovery writes the GPU's name here, with hyphens for spaces.
PRODUCT = "nvidia.com/gpu.product"


def choose_placement(cell: Cell, nodes: Callable[[], list[Object]]) -> tuple[Placement, tuple[Deviation, ...]]:
    if cell.gpus == "0":
        return Placement(), ()
    table, model = cell.settings.kubernetes, cell.axes.get("gpu-model")
    model_label = table.gpu_models.get(normalize_gpu_model(model or ""))
    labels = {model_label[0]: (model_label[1],)} if model_label else dict[str, tuple[str, ...]]()
    needs_nodes = cell.gpus == "all" or bool(model and not model_label)
    # A cluster that scales from zero may have no nodes yet, so a cell that requires its GPUs just asks for them.
    requested = None if needs_nodes else (Placement(int(cell.gpus), labels), ())
    if requested and cell.settings.without_gpu == "require":
        return requested
    try:
        suitable = [node for node in nodes() if _has_labels(cell, node, model_label) and _is_schedulable(cell, node)]
    except HostError as error:
        if error.code != ReasonCode.CLUSTER_REFUSED:
            raise
        if requested:
            return requested
        raise _make_forbidden_error(cell, error) from None
    count, shortage = decide_gpu_count(cell, max(map(_count_gpus, suitable), default=0), "the cluster's best node")
    if model and not model_label:
        labels = {PRODUCT: tuple(sorted({node["metadata"]["labels"][PRODUCT] for node in suitable}))}
    return Placement(count, labels if count else {}), shortage


def _has_labels(cell: Cell, node: Object, model_label: tuple[str, str] | None) -> bool:
    labels = node["metadata"].get("labels", {})
    wanted = {ARCHITECTURE: DEBIAN_ARCHITECTURES.get(cell.settings.platform or host_architecture())}
    wanted |= {**cell.settings.kubernetes.node_selector, **dict([model_label] if model_label else [])}
    has_model = (
        model_label or "gpu-model" not in cell.axes or (PRODUCT in labels and matches_model(cell, labels[PRODUCT]))
    )
    return bool(has_model) and wanted.items() <= labels.items()


def _is_schedulable(cell: Cell, node: Object) -> bool:
    """Tell whether the Kubernetes scheduler would put the cell's pod on this node."""
    spec, conditions = node.get("spec", {}), node["status"].get("conditions", [])
    taints = [taint for taint in spec.get("taints", []) if taint["effect"] != "PreferNoSchedule"]
    # Kubernetes adds these two taints itself, but only after a delay.
    if spec.get("unschedulable"):
        taints.append({"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"})
    if any(condition["type"] == "Ready" and condition["status"] != "True" for condition in conditions):
        taints.append({"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"})
    tolerations = [GPU_TOLERATION, *cell.settings.kubernetes.tolerations]
    return all(any(_tolerates(toleration, taint) for toleration in tolerations) for taint in taints)


def _tolerates(toleration: Mapping[str, str], taint: Mapping[str, str]) -> bool:
    """A toleration with no value matches every value, and one with no effect matches every effect."""
    return all(toleration[field] == taint.get(field) for field in ("key", "value", "effect") if field in toleration)


def _count_gpus(node: Object) -> int:
    return int(node["status"].get("allocatable", {}).get(GPU, 0))


def _make_forbidden_error(cell: Cell, error: HostError) -> HostError:
    setting, alternative = (
        ('gpus = "all"', "give a number") if cell.gpus == "all" else ("gpu-model", "set kubernetes.gpu-models")
    )
    fix = f"grant the ClusterRole in kubernetes/rbac.yaml, or {alternative}"
    detail = error.message.partition("\n")[2]
    return HostError(
        ReasonCode.CLUSTER_REFUSED, f"{setting} takes a list of the nodes, which the cluster denies; {fix}\n{detail}"
    )

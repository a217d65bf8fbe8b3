"""The variables, labels and folders that a DLC of each kind has."""

from dlc_matrix.catalog.specs import Spec
from dlc_matrix.catalog.tables import minor_of, numbers

FOLDERS = ("/opt/ml/code", "/opt/ml/input/config", "/opt/ml/input/data", "/opt/ml/model", "/opt/ml/output/data")

_COMMON = {
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "UTF-8",
    "LANG": "C.UTF-8",
    "LC_ALL": "C.UTF-8",
}
_TENSORFLOW_2_4 = {
    "KMP_AFFINITY": "granularity=fine,compact,1,0",
    "KMP_BLOCKTIME": "1",
    "KMP_SETTINGS": "0",
    "RDMAV_FORK_SAFE": "1",
    "TF_AUTOTUNE_THRESHOLD": "2",
}
# The cards that extensions are compiled for, by the first and last torch whose images have that list.
_ARCHITECTURES = {
    ((1, 7), (1, 7)): "3.5 3.7 5.2 6.0 6.1 7.0+PTX 8.0",
    ((1, 8), (2, 0)): "3.7 5.0 7.0+PTX 8.0",
    ((2, 1), (2, 5)): "5.2 7.0+PTX 7.5 8.0 8.6 9.0",
}
_LABEL = "com.amazonaws.ml.engines.sagemaker.dlc"


def environment(spec: Spec) -> dict[str, str]:
    uri = spec.uri
    release = numbers(minor_of(str(uri.framework_version)))
    variables = {**_COMMON, "DLC_CONTAINER_TYPE": spec.job}
    if spec.job == "inference":  # its other variables are for the model server, which a rebuild leaves out
        return variables
    if _is_for_sagemaker(spec):
        variables["SAGEMAKER_TRAINING_MODULE"] = f"sagemaker_{uri.framework}_container.training:main"
    if uri.package == "tensorflow":
        return variables | (_TENSORFLOW_2_4 if release == (2, 4) else {})
    for (first, last), architectures in _ARCHITECTURES.items():
        if first <= release <= last and uri.device != "cpu":
            variables["TORCH_CUDA_ARCH_LIST"] = architectures
    if release == (1, 7):
        variables["DGLBACKEND"] = "pytorch"
    if uri.vendor == "huggingface" and release >= (2, 6):
        variables["HF_HUB_USER_AGENT_ORIGIN"] = "aws:sagemaker:gpu-cuda:training"
    return variables


def labels(spec: Spec) -> dict[str, str]:
    uri = spec.uri

    def dashed(version: str | None) -> str | None:
        return version and version.replace(".", "-")

    framework = f"{uri.vendor}-{uri.framework}" if uri.vendor else uri.framework
    gpu = f"gpu.cu{uri.cuda.replace('.', '')}" if uri.cuda else "gpu"
    facts = {
        "framework": f"{framework}.{dashed(uri.framework_version)}",
        "device": "cpu" if uri.device == "cpu" else gpu,
        "arch": "x86" if spec.processor == "x86_64" else uri.variant,
        "python": uri.python and f"py{uri.python.replace('.', '')}",
        "os": dashed(uri.os),
        "job": spec.job,
        "contributor": uri.vendor,
        "lib.transformers": dashed(uri.transformers),
    }
    standard = {f"{_LABEL}.{key}.{value}": "true" for key, value in facts.items() if value}
    return {"dlc_major_version": uri.release or "1", **standard, "dlc-matrix.rebuild-of": spec.name}


def _is_for_sagemaker(spec: Spec) -> bool:
    """A tag with no platform is the SageMaker image, except on Amazon Linux."""
    if spec.uri.platform:
        return spec.uri.platform.startswith("sagemaker")
    return not str(spec.uri.os).startswith("amzn")

"""What a DLC holds: its URI, completed from the catalogue of released images."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from packaging.requirements import Requirement

from dlc_matrix.catalog.frameworks import CPU, GLIBC, list_candidates
from dlc_matrix.catalog.tables import read_table, split_version, truncate_to_minor
from dlc_matrix.catalog.uris import InvalidDlcError, Uri, parse_uri
from dlc_matrix.util.text import find_nearest

OLDEST_PYTHON = (3, 6)
# A rebuild installs these. The image's other pins bind only what the matrix asks for.
_INSTALLED = ("datasets", "accelerate", "huggingface-hub")
_ARM = ("arm64", "graviton")
# Earlier releases were compiled against NumPy 1 without saying so, and their images have it.
_FIRST_WITH_NUMPY_2 = {"torch": (2, 3), "tensorflow": (2, 18)}
_FIRST_TRAINER_WITH_ACCELERATE = (4, 28)
# The Hugging Face images have pins and dates. AWS's own have only their tags, which no spec depends on.
_TABLES = ("dlc_images", "dlc_tags")


@dataclass(frozen=True)
class DlcSpec:
    uri: Uri  # with a short tag completed
    catalogued: bool
    base_cuda: str | None  # with the patch of the nvidia/cuda image, where that is known
    as_of: str | None
    pins: Mapping[str, str]  # a specifier for each package

    @property
    def name(self) -> str:
        return f"{self.uri.repository}:{self.uri.tag}"

    @property
    def job(self) -> str:
        return self.uri.job or "training"

    @property
    def architecture(self) -> str:
        return "aarch64" if self.uri.variant in _ARM else "x86_64"

    @property
    def installed(self) -> dict[str, str]:
        """The packages of a rebuild besides the tag's own, as a matrix would write them."""
        found = {name: self.pins[name].removeprefix("==") for name in _INSTALLED if name in self.pins}
        if self.uri.transformers:
            found.setdefault("datasets", "latest")
            if self.uri.package == "torch" and split_version(self.uri.transformers) >= _FIRST_TRAINER_WITH_ACCELERATE:
                found.setdefault("accelerate", "latest")
        return found

    @property
    def needs_numpy_1(self) -> bool:
        return split_version(str(self.uri.framework_version)) < _FIRST_WITH_NUMPY_2[str(self.uri.package)]


def derive_axes(uri: Uri) -> dict[str, str]:
    """What the tag of a PyTorch or TensorFlow image says, as a matrix would write it."""
    axes = {
        str(uri.package): uri.framework_version,
        "cuda": CPU if uri.device == CPU else uri.cuda,
        "python": None if uri.python == "3" else uri.python,
        "os": uri.os,
        "transformers": uri.transformers,
    }
    return {axis: value for axis, value in axes.items() if value}


def explain_unsupported_dlc(uri: Uri) -> str | None:
    if uri.tag is None:
        return "a digest alone does not say what the image holds"
    if uri.package is None:
        return f"it is for {uri.framework}, and only PyTorch and TensorFlow images can be rebuilt"
    if uri.job == "inference" and uri.vendor:
        return f"it is {uri.vendor}'s inference image, built around its own model server"
    if uri.variant not in (None, *_ARM) or uri.device not in (None, CPU, "gpu"):
        return (
            f"its {uri.variant or uri.device} build of {uri.framework} is not a public one for NVIDIA GPUs or the CPU"
        )
    if uri.python not in (None, "3") and split_version(str(uri.python)) < OLDEST_PYTHON:
        return f"it has Python {uri.python}, and cells go back to 3.6"
    if uri.os not in (None, *GLIBC):
        return f"this release has no base for {uri.os}"
    return None


@cache
def load_spec(text: str) -> DlcSpec:
    uri = parse_uri(text)
    if reason := explain_unsupported_dlc(uri):
        raise InvalidDlcError(
            f'{uri.repository} cannot be rebuilt: {reason}; to run in the image itself, use image = "…"'
        )
    released = [(entry, row) for entry, row in _load_catalog() if _is_short_for(uri, entry)]
    if not released:
        return DlcSpec(uri, False, uri.cuda, _estimate_date(uri), {})
    entry, row = released[-1]
    completed = {
        key: getattr(entry, key) for key in ("tag", "framework_version", "transformers", "python", "cuda", "os")
    }
    pins = {pin.name: str(pin.specifier) for pin in map(Requirement, filter(None, row["pins"].split(";")))}
    return DlcSpec(dataclasses.replace(uri, **completed), True, row["cuda"], max(row["as_of"], uri.day or ""), pins)


def find_released_images(pattern: str) -> list[str]:
    """The released images that a glob selects, each under the glob's registry if it has one.

    A glob that matches a Hugging Face image selects only those, as it did before AWS's own images were listed.
    """
    registry, slash, glob = pattern.rpartition("/")
    for table in _TABLES:
        if found := [f"{registry}{slash}{name}" for name in _list_image_names(table) if fnmatchcase(name, glob)]:
            return found
    near = find_nearest(glob, [name for table in _TABLES for name in _list_image_names(table)], cutoff=0)
    raise InvalidDlcError(f'no released image matches "{glob}"; the nearest is "{near}"')


def _list_image_names(table: str) -> list[str]:
    return [f"{row['repository']}:{row['tag']}" for row in read_table(table)]


@cache
def _load_catalog() -> list[tuple[Uri, dict[str, str]]]:
    return [(parse_uri(f"{row['repository']}:{row['tag']}"), row) for row in read_table("dlc_images")]


def _is_short_for(uri: Uri, entry: Uri) -> bool:
    parts = ("repository", "framework_version", "transformers", "device", "python", "cuda", "os")
    pairs = [(getattr(uri, part), getattr(entry, part)) for part in parts]
    return all(said is None or f"{whole}.".startswith(f"{said}.") for said, whole in pairs)


def _estimate_date(uri: Uri) -> str | None:
    """A Hugging Face image follows its releases closely. AWS rebuilds the others for years, so they have no day."""
    if not uri.transformers:
        return uri.day
    versions = {str(uri.package): uri.framework_version, "transformers": uri.transformers}
    found = [list_candidates(name, f"=={version}.*") for name, version in versions.items()]
    return max(uri.day or "", *(known[-1]["day"] for known in found)) if all(found) else uri.day


DLC_DIRECTORIES = ("/opt/ml/code", "/opt/ml/input/config", "/opt/ml/input/data", "/opt/ml/model", "/opt/ml/output/data")

_COMMON_VARIABLES = {
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "UTF-8",
    "LANG": "C.UTF-8",
    "LC_ALL": "C.UTF-8",
}
_TENSORFLOW_2_4_VARIABLES = {
    "KMP_AFFINITY": "granularity=fine,compact,1,0",
    "KMP_BLOCKTIME": "1",
    "KMP_SETTINGS": "0",
    "RDMAV_FORK_SAFE": "1",
    "TF_AUTOTUNE_THRESHOLD": "2",
}
# The cards that extensions are compiled for, by the first and last torch whose images have that list.
_GPU_ARCHITECTURES = {
    ((1, 7), (1, 7)): "3.5 3.7 5.2 6.0 6.1 7.0+PTX 8.0",
    ((1, 8), (2, 0)): "3.7 5.0 7.0+PTX 8.0",
    ((2, 1), (2, 5)): "5.2 7.0+PTX 7.5 8.0 8.6 9.0",
}
_LABEL_PREFIX = "com.amazonaws.ml.engines.sagemaker.dlc"


def build_dlc_environment(spec: DlcSpec) -> dict[str, str]:
    uri = spec.uri
    release = split_version(truncate_to_minor(str(uri.framework_version)))
    variables = {**_COMMON_VARIABLES, "DLC_CONTAINER_TYPE": spec.job}
    if spec.job == "inference":  # its other variables are for the model server, which a rebuild leaves out
        return variables
    if _is_for_sagemaker(spec):
        variables["SAGEMAKER_TRAINING_MODULE"] = f"sagemaker_{uri.framework}_container.training:main"
    if uri.package == "tensorflow":
        return variables | (_TENSORFLOW_2_4_VARIABLES if release == (2, 4) else {})
    for (first, last), architectures in _GPU_ARCHITECTURES.items():
        if first <= release <= last and uri.device != "cpu":
            variables["TORCH_CUDA_ARCH_LIST"] = architectures
    if release == (1, 7):
        variables["DGLBACKEND"] = "pytorch"
    if uri.vendor == "huggingface" and release >= (2, 6):
        variables["HF_HUB_USER_AGENT_ORIGIN"] = "aws:sagemaker:gpu-cuda:training"
    return variables


def build_dlc_labels(spec: DlcSpec) -> dict[str, str]:
    uri = spec.uri

    def dashed(version: str | None) -> str | None:
        return version and version.replace(".", "-")

    framework = f"{uri.vendor}-{uri.framework}" if uri.vendor else uri.framework
    gpu = f"gpu.cu{uri.cuda.replace('.', '')}" if uri.cuda else "gpu"
    facts = {
        "framework": f"{framework}.{dashed(uri.framework_version)}",
        "device": "cpu" if uri.device == "cpu" else gpu,
        "arch": "x86" if spec.architecture == "x86_64" else uri.variant,
        "python": uri.python and f"py{uri.python.replace('.', '')}",
        "os": dashed(uri.os),
        "job": spec.job,
        "contributor": uri.vendor,
        "lib.transformers": dashed(uri.transformers),
    }
    standard = {f"{_LABEL_PREFIX}.{key}.{value}": "true" for key, value in facts.items() if value}
    return {"dlc_major_version": uri.release or "1", **standard, "dlc-matrix.rebuild-of": spec.name}


def _is_for_sagemaker(spec: DlcSpec) -> bool:
    """A tag with no platform is the SageMaker image, except on Amazon Linux."""
    if spec.uri.platform:
        return spec.uri.platform.startswith("sagemaker")
    return not str(spec.uri.os).startswith("amzn")

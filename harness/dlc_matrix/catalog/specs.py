"""What a Deep Learning Container (DLC) contains: its versions and pins, and its variables, labels and directories."""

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
# A rebuilt image always has these packages. The DLC's other pins apply only to packages that the matrix asks for.
_INSTALLED = ("datasets", "accelerate", "huggingface-hub")
_ARM = ("arm64", "graviton")
# Earlier releases were compiled against NumPy 1 but do not declare that, and their DLCs have NumPy 1.
_FIRST_WITH_NUMPY_2 = {"torch": (2, 3), "tensorflow": (2, 18)}
_FIRST_TRAINER_WITH_ACCELERATE = (4, 28)
# The first table has the Hugging Face images with their pins and dates. The second has only the tags of AWS's own
# images, and it is used only to expand globs.
_TABLES = ("dlc_images", "dlc_tags")


@dataclass(frozen=True)
class DlcSpec:
    """A DLC's URI, completed with what the catalog of released images knows about it."""

    uri: Uri  # An abbreviated tag is expanded to the full one.
    catalogued: bool
    base_cuda: str | None  # The version of the nvidia/cuda image, including the patch number if it is known.
    as_of: str | None
    pins: Mapping[str, str]  # A version specifier for each package.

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
        """The packages of a rebuilt image besides those in its tag, with their versions in the matrix's syntax."""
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
    """Return the axis values that the tag of a PyTorch or TensorFlow image states."""
    axes = {
        str(uri.package): uri.framework_version,
        "cuda": CPU if uri.device == CPU else uri.cuda,
        "python": None if uri.python == "3" else uri.python,
        "os": uri.os,
        "transformers": uri.transformers,
    }
    return {axis: value for axis, value in axes.items() if value}


def explain_unsupported_dlc(uri: Uri) -> str | None:
    """Explain why this DLC cannot be rebuilt, or return None if it can."""
    if uri.tag is None:
        return "it has only a digest, and the versions are read from the tag"
    if uri.package is None:
        return f"it is for {uri.framework}, and only PyTorch and TensorFlow images can be rebuilt"
    if uri.job == "inference" and uri.vendor:
        return f"it is {uri.vendor}'s inference image, built around its own model server"
    if uri.variant not in (None, *_ARM) or uri.device not in (None, CPU, "gpu"):
        return (
            f"its {uri.variant or uri.device} build of {uri.framework} is not a public one for NVIDIA GPUs or the CPU"
        )
    if uri.python not in (None, "3") and split_version(str(uri.python)) < OLDEST_PYTHON:
        return f"it has Python {uri.python}, and the oldest supported version is 3.6"
    if uri.os not in (None, *GLIBC):
        return f"dlc-matrix has no base image for {uri.os}"
    return None


@cache
def load_spec(text: str) -> DlcSpec:
    """Return the specification of the DLC with this URI. An abbreviated tag selects the newest image that matches."""
    uri = parse_uri(text)
    if reason := explain_unsupported_dlc(uri):
        raise InvalidDlcError(
            f'{uri.repository} cannot be rebuilt: {reason}; to run in the image itself, use image = "…"'
        )
    released = [(entry, row) for entry, row in _load_catalog() if _is_abbreviation_of(uri, entry)]
    if not released:
        return DlcSpec(uri, False, uri.cuda, _estimate_date(uri), {})
    entry, row = released[-1]
    completed = {
        key: getattr(entry, key) for key in ("tag", "framework_version", "transformers", "python", "cuda", "os")
    }
    pins = {pin.name: str(pin.specifier) for pin in map(Requirement, filter(None, row["pins"].split(";")))}
    return DlcSpec(dataclasses.replace(uri, **completed), True, row["cuda"], max(row["as_of"], uri.day or ""), pins)


def find_released_images(pattern: str) -> list[str]:
    """Return the released images that match a glob. If the glob names a registry, so do the results.

    A glob that matches any Hugging Face image selects only Hugging Face images. That keeps the meaning of globs that
    were written before the catalog listed AWS's own images.
    """
    registry, slash, glob = pattern.rpartition("/")
    for table in _TABLES:
        if found := [f"{registry}{slash}{name}" for name in _list_image_names(table) if fnmatchcase(name, glob)]:
            return found
    nearest = find_nearest(glob, [name for table in _TABLES for name in _list_image_names(table)], cutoff=0)
    raise InvalidDlcError(f'no released image matches "{glob}"; the nearest is "{nearest}"')


def _list_image_names(table: str) -> list[str]:
    return [f"{row['repository']}:{row['tag']}" for row in read_table(table)]


@cache
def _load_catalog() -> list[tuple[Uri, dict[str, str]]]:
    return [(parse_uri(f"{row['repository']}:{row['tag']}"), row) for row in read_table("dlc_images")]


def _is_abbreviation_of(uri: Uri, entry: Uri) -> bool:
    parts = ("repository", "framework_version", "transformers", "device", "python", "cuda", "os")
    pairs = [(getattr(uri, part), getattr(entry, part)) for part in parts]
    return all(given is None or f"{full}.".startswith(f"{given}.") for given, full in pairs)


def _estimate_date(uri: Uri) -> str | None:
    """Return the date to resolve packages as of, for an image that is not in the catalog.

    A Hugging Face image appears soon after the releases in its tag. AWS keeps rebuilding its other images for years, so
    they have a date only if their tag does.
    """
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
# The GPU architectures that extensions are compiled for, by the first and last torch release that uses each list.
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
    if spec.job == "inference":
        # The image's other variables configure its model server, which a rebuilt image does not have.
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
    properties = {
        "framework": f"{framework}.{dashed(uri.framework_version)}",
        "device": "cpu" if uri.device == "cpu" else gpu,
        "arch": "x86" if spec.architecture == "x86_64" else uri.variant,
        "python": uri.python and f"py{uri.python.replace('.', '')}",
        "os": dashed(uri.os),
        "job": spec.job,
        "contributor": uri.vendor,
        "lib.transformers": dashed(uri.transformers),
    }
    standard = {f"{_LABEL_PREFIX}.{key}.{value}": "true" for key, value in properties.items() if value}
    return {"dlc_major_version": uri.release or "1", **standard, "dlc-matrix.rebuild-of": spec.name}


def _is_for_sagemaker(spec: DlcSpec) -> bool:
    """A tag that names no platform is the SageMaker image, except on Amazon Linux."""
    if spec.uri.platform:
        return spec.uri.platform.startswith("sagemaker")
    return not str(spec.uri.os).startswith("amzn")

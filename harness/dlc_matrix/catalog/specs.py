"""What a DLC holds: its URI, completed from the catalogue of released images."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache

from packaging.requirements import Requirement

from dlc_matrix.catalog.bases import GLIBC
from dlc_matrix.catalog.frameworks import CPU, candidates
from dlc_matrix.catalog.tables import numbers, rows
from dlc_matrix.catalog.uris import NotADlc, Uri, parse_uri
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
class Spec:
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
    def processor(self) -> str:
        return "aarch64" if self.uri.variant in _ARM else "x86_64"

    @property
    def installed(self) -> dict[str, str]:
        """The packages of a rebuild besides the tag's own, as a matrix would write them."""
        found = {name: self.pins[name].removeprefix("==") for name in _INSTALLED if name in self.pins}
        if self.uri.transformers:
            found.setdefault("datasets", "latest")
            if self.uri.package == "torch" and numbers(self.uri.transformers) >= _FIRST_TRAINER_WITH_ACCELERATE:
                found.setdefault("accelerate", "latest")
        return found

    @property
    def needs_numpy_1(self) -> bool:
        return numbers(str(self.uri.framework_version)) < _FIRST_WITH_NUMPY_2[str(self.uri.package)]


def axes_of(uri: Uri) -> dict[str, str]:
    """What the tag of a PyTorch or TensorFlow image says, as a matrix would write it."""
    axes = {
        str(uri.package): uri.framework_version,
        "cuda": CPU if uri.device == CPU else uri.cuda,
        "python": None if uri.python == "3" else uri.python,
        "os": uri.os,
        "transformers": uri.transformers,
    }
    return {axis: value for axis, value in axes.items() if value}


def why_no_cell(uri: Uri) -> str | None:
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
    if uri.python not in (None, "3") and numbers(str(uri.python)) < OLDEST_PYTHON:
        return f"it has Python {uri.python}, and cells go back to 3.6"
    if uri.os not in (None, *GLIBC):
        return f"this release has no base for {uri.os}"
    return None


@cache
def spec_of(text: str) -> Spec:
    uri = parse_uri(text)
    if reason := why_no_cell(uri):
        raise NotADlc(f'{uri.repository} cannot be rebuilt: {reason}; to run in the image itself, use image = "…"')
    released = [(entry, row) for entry, row in _catalogue() if _is_short_for(uri, entry)]
    if not released:
        return Spec(uri, False, uri.cuda, _day_of_uncatalogued(uri), {})
    entry, row = released[-1]
    completed = {
        key: getattr(entry, key) for key in ("tag", "framework_version", "transformers", "python", "cuda", "os")
    }
    pins = {pin.name: str(pin.specifier) for pin in map(Requirement, filter(None, row["pins"].split(";")))}
    return Spec(dataclasses.replace(uri, **completed), True, row["cuda"], max(row["as_of"], uri.day or ""), pins)


def matching(pattern: str) -> list[str]:
    """The released images that a glob selects, each under the glob's registry if it has one.

    A glob that matches a Hugging Face image selects only those, as it did before AWS's own images were listed.
    """
    registry, slash, glob = pattern.rpartition("/")
    for table in _TABLES:
        if found := [f"{registry}{slash}{name}" for name in _names(table) if fnmatchcase(name, glob)]:
            return found
    near = find_nearest(glob, [name for table in _TABLES for name in _names(table)], cutoff=0)
    raise NotADlc(f'no released image matches "{glob}"; the nearest is "{near}"')


def _names(table: str) -> list[str]:
    return [f"{row['repository']}:{row['tag']}" for row in rows(table)]


@cache
def _catalogue() -> list[tuple[Uri, dict[str, str]]]:
    return [(parse_uri(f"{row['repository']}:{row['tag']}"), row) for row in rows("dlc_images")]


def _is_short_for(uri: Uri, entry: Uri) -> bool:
    parts = ("repository", "framework_version", "transformers", "device", "python", "cuda", "os")
    pairs = [(getattr(uri, part), getattr(entry, part)) for part in parts]
    return all(said is None or f"{whole}.".startswith(f"{said}.") for said, whole in pairs)


def _day_of_uncatalogued(uri: Uri) -> str | None:
    """A Hugging Face image follows its releases closely. AWS rebuilds the others for years, so they have no day."""
    if not uri.transformers:
        return uri.day
    versions = {str(uri.package): uri.framework_version, "transformers": uri.transformers}
    found = [candidates(name, f"=={version}.*") for name, version in versions.items()]
    return max(uri.day or "", *(known[-1]["day"] for known in found)) if all(found) else uri.day

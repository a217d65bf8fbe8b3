"""Recognises how a project asks for a specific build of PyTorch, so that the cell's `cuda` can choose it instead."""

import copy
import re
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from dlc_matrix.catalog.frameworks import CPU
from dlc_matrix.host.indexes import is_pytorch_index

# The packages of which PyTorch's indexes have a separate build for each CUDA version.
FAMILY = frozenset(
    {"torch", "torchvision", "torchaudio", "torchcodec", "torchtext", "torchdata", "torchao", "xformers", "triton"}
)
_BUILD = r"cpu|cu\d{2,3}|rocm[\d.]+|xpu"


def find_mirror_root(address: str) -> str | None:
    """If this is one build's index on a mirror of PyTorch's, return the matching value for `indexes.pytorch`."""
    match = re.fullmatch(rf"(.+/pytorch(?:/whl|-wheels))/(?:{_BUILD})/?", address)
    return match[1] if match else None


def find_build_in_url(address: str) -> str | None:
    """Return the build that an address on PyTorch's index is for, such as "cu121"."""
    match = re.search(rf"/({_BUILD})(/|$)", urlsplit(address).path)
    return match[1] if match else None


def build_to_cuda(build: str) -> str | None:
    """Return the value of `cuda` for a build, or None for other accelerators."""
    if match := re.fullmatch(r"cu(\d+)(\d)", build):
        return f"{match[1]}.{match[2]}"
    return CPU if build == CPU else None


def split_build(requirement: Requirement) -> tuple[Requirement, str | None]:
    """Turn torch==2.4.1+cu121, or the address of that wheel, into torch==2.4.1 and "cu121"."""
    if requirement.name not in FAMILY:
        return requirement, None
    public = copy.copy(requirement)
    if requirement.url and is_pytorch_index(requirement.url):
        if wheel := re.search(r"/\w+-(\d[\w.]*)[^/]*\.whl", unquote(requirement.url)):
            public.url, public.specifier = None, SpecifierSet(f"=={wheel[1]}")
            return public, find_build_in_url(requirement.url)
    elif local := re.search(rf"\+({_BUILD})[\w.]*", str(requirement.specifier)):
        public.specifier = SpecifierSet(str(requirement.specifier).replace(local[0], "").replace("===", "=="))
        return public, local[1]
    return requirement, None

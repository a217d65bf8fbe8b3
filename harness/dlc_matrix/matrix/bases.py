"""Decides what a cell needs from its base image."""

from dlc_matrix.catalog.base_images import BaseNeeds
from dlc_matrix.catalog.frameworks import CPU, find_release, load_releases
from dlc_matrix.catalog.tables import split_version, truncate_to_minor
from dlc_matrix.matrix.cell import Cell, choose_os

# From this release on, Keras compiles its optimizers with XLA, which needs the toolkit's ptxas and libdevice.
_FIRST_TENSORFLOW_WITH_XLA = (2, 11)


def describe_base_needs(cell: Cell, os: str, version: str | None, cuda: str, *, has_deepspeed: bool) -> BaseNeeds:
    """`version` is the framework's, if it is known, and `cuda` is the CUDA version that the framework was built for."""
    cuda = cell.axes.get("toolkit-cuda") or cell.axes.get("cuda", cuda)
    if cell.spec and cell.spec.base_cuda and "cuda" in cell.implied and cuda != CPU:
        cuda = cell.spec.base_cuda
    toolkit = _choose_toolkit(cell, version, has_deepspeed)
    cudnn = None
    if cell.framework == "tensorflow":
        cudnn = (find_release("tensorflow", version) or list(load_releases("tensorflow").values())[-1]).cudnn
    return BaseNeeds(
        os,
        None if cuda == CPU else cuda,
        toolkit,
        prefers_cudnn=cell.spec is not None,
        cudnn=cudnn,
        exact="toolkit-cuda" in cell.axes,
    )


def predict_base_needs(cell: Cell) -> BaseNeeds | None:
    """Describe the needs before the cell is locked. Return None if they depend on a version that is not chosen yet."""
    version = cell.packages[cell.framework].minor if cell.framework else None
    release = find_release(cell.framework, version, cell.planned_platform)
    cuda = cell.axes.get("toolkit-cuda") or cell.cuda or (release.default_cuda if release else None)
    if cell.cpu_build and "toolkit-cuda" not in cell.axes:
        return BaseNeeds(choose_os(cell, version))
    if cuda is None or (cell.framework == "tensorflow" and not release):
        return None
    has_deepspeed = "deepspeed" in cell.packages
    return describe_base_needs(cell, choose_os(cell, version), version, cuda, has_deepspeed=has_deepspeed)


def _choose_toolkit(cell: Cell, version: str | None, has_deepspeed: bool) -> str | None:
    if cell.toolkit:
        return cell.toolkit
    # DeepSpeed compiles CUDA code, as packages built without isolation often do, and a DLC includes nvcc.
    if cell.spec or has_deepspeed or not all(options.isolated for options in cell.options.values()):
        return "devel"
    if cell.framework == "tensorflow":
        is_old = version and split_version(truncate_to_minor(version)) < _FIRST_TENSORFLOW_WITH_XLA
        return "runtime" if is_old else "devel"
    # Only torch's wheels bring their own CUDA libraries.
    return None if cell.framework == "torch" else "runtime"

"""The operating system of a cell's base image."""

from dlc_matrix.catalog.bases import default_os
from dlc_matrix.catalog.frameworks import CPU, release_of
from dlc_matrix.matrix.cell import Cell


def os_of(cell: Cell, framework_version: str | None) -> str:
    release = release_of(cell.framework, framework_version, cell.planned_platform)
    cuda = cell.axes.get("toolkit-cuda") or cell.axes.get("cuda") or (release.default_cuda if release else CPU)
    return cell.axes.get("os") or default_os(None if cuda == CPU else cuda)

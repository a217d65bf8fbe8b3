"""Checks that an image matches its cell. The checks are those that AWS runs on its DLCs, plus package versions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dlc_matrix.catalog.frameworks import CPU
from dlc_matrix.catalog.specs import DLC_DIRECTORIES, DlcSpec, build_dlc_environment, build_dlc_labels, derive_axes
from dlc_matrix.catalog.tables import split_version, truncate_to_minor
from dlc_matrix.images.extension import list_preserved_packages
from dlc_matrix.images.inspection import ImageInfo
from dlc_matrix.locking.bases import find_published_base, get_base_needs
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.axes import is_package
from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.matrix.product import infer_image_axes
from dlc_matrix.matrix.versions import LATEST, NONE, parse_version_spec, satisfies

_MAX_LISTED_DIFFERENCES = 5


@dataclass(frozen=True)
class Check:
    kind: str
    wanted: str
    got: str
    ok: bool

    @property
    def deviation(self) -> Deviation:
        return Deviation(self.kind, self.wanted, self.got)


def check_built_image(locked: LockedCell, info: ImageInfo) -> list[Check]:
    """Check an image that was built from the lock."""
    cell, spec = locked.cell, locked.cell.spec
    axes = {"python": cell.python, "cuda": cell.cuda or locked.cuda}
    if "os" in cell.axes or not cell.settings.base:
        axes["os"] = locked.os
    axes |= {name: cell.axes[name] for name in (*cell.packages, *cell.absent)}
    if spec:  # The DLC's specification takes precedence over the matrix.
        axes |= {name: text for name, text in spec.pins.items() if name in cell.packages}
        axes |= {name: text for name, text in spec.installed.items() if text != LATEST or name in cell.absent}
        axes |= derive_axes(spec.uri)
    checks = list(_check_axes(axes, cell.framework, info))
    nvcc = truncate_to_minor(cell.axes.get("toolkit-cuda", axes["cuda"]))
    needs, base = get_base_needs(locked), find_published_base(locked)
    if nvcc != CPU and needs.toolkit == "devel":
        if needs.cudnn and base and base.cuda:  # The base may have another CUDA version, for the sake of its cuDNN.
            nvcc = truncate_to_minor(base.cuda)
        checks.append(Check("nvcc", nvcc, info.nvcc or NONE, info.nvcc == nvcc))
    checks.append(_summarize("lock", "every pin", _compare_versions(locked.releases, info.packages)))
    checks.append(_summarize("pip-check", "clean", ["no pip"] if info.pip_complaints is None else info.pip_complaints))
    return [*checks, *(_check_dlc_conventions(spec, info) if spec else ())]


def check_extended_image(locked: LockedCell, before: ImageInfo, after: ImageInfo) -> list[Check]:
    """Check that an existing image has what its tag and the cell name, and that extending it changed nothing else."""
    cell = locked.cell
    named = {name: cell.axes[name] for name in (*cell.packages, *cell.absent) if name not in cell.implied}
    new_errors = [line for line in after.pip_complaints or () if line not in (before.pip_complaints or ())]
    return [
        *_check_axes(infer_image_axes(str(cell.image)) | named, cell.framework, after),
        _summarize("moved", "nothing", _compare_versions(list_preserved_packages(cell, before), after.distributions)),
        _summarize("pip-check", "no new complaint", new_errors),
    ]


def _check_axes(axes: Mapping[str, str], framework: str | None, info: ImageInfo) -> Iterator[Check]:
    if "os" in axes:
        yield Check("os", axes["os"], info.os, axes["os"] == info.os)
    if "python" in axes:
        yield Check("python", axes["python"], info.python, f"{info.python}.".startswith(f"{axes['python']}."))
    for name in filter(is_package, axes):
        asked, got = parse_version_spec(axes[name]), info.packages.get(name, NONE)
        if NONE in (asked.text, got):
            yield Check(name, asked.text, got, asked.text == got)
        else:
            yield Check(name, asked.text, got, satisfies(got, asked.specifier))
    built_for = info.framework_cuda.get(framework or "")
    # TensorFlow uses the same wheel for CPU and GPU, and its newest releases do not record their CUDA version.
    if "cuda" in axes and (framework == "torch" or (built_for and axes["cuda"] != CPU)):
        yield Check("cuda", axes["cuda"], built_for or NONE, built_for == axes["cuda"])


def _check_dlc_conventions(spec: DlcSpec, info: ImageInfo) -> Iterator[Check]:
    yield Check("processor", spec.architecture, info.processor, spec.architecture == info.processor)
    yield _summarize("environment", "the DLC's", _compare_values(build_dlc_environment(spec), info.env))
    yield _summarize("labels", "the DLC's", _compare_values(build_dlc_labels(spec), info.labels))
    yield _summarize("layout", "/opt/ml", [f"no {path}" for path in DLC_DIRECTORIES if path not in info.folders])
    leftovers = list(info.litter)
    # From Python 3.7, the backport shadows the standard library's module.
    if "dataclasses" in info.packages and split_version(info.python.rpartition(".")[0]) >= (3, 7):
        leftovers.append("the dataclasses backport")
    yield _summarize("leftovers", NONE, leftovers)


def _compare_versions(wanted_versions: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    return [
        f"{name} {found.get(name, 'missing')}, not {version}"
        for name, version in wanted_versions.items()
        if name not in found or not satisfies(found[name], f"=={version}")
    ]


def _compare_values(expected: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    differing = [name for name, value in expected.items() if found.get(name) != value]
    return [f"{name}={found[name]}" if name in found else f"no {name}" for name in differing]


def _summarize(kind: str, expected: str, differences: Sequence[str]) -> Check:
    """Combine a list of differences into one check, which passes if the list is empty."""
    listed = list(differences[:_MAX_LISTED_DIFFERENCES])
    if len(differences) > len(listed):
        listed.append(f"and {len(differences) - len(listed)} more")
    return Check(kind, expected, "; ".join(listed) or expected, not differences)

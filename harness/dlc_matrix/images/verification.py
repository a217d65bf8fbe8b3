"""Holds an image against what its cell says it is. This is AWS's own checklist, with the versions added."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dlc_matrix.catalog.frameworks import CPU
from dlc_matrix.catalog.specs import DLC_DIRECTORIES, DlcSpec, build_dlc_environment, build_dlc_labels, derive_axes
from dlc_matrix.catalog.tables import split_version, truncate_to_minor
from dlc_matrix.images.extension import list_preserved_packages
from dlc_matrix.images.inspection import ImageInfo
from dlc_matrix.images.layers import choose_toolkit
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.axes import is_package
from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.matrix.product import infer_image_axes
from dlc_matrix.matrix.versions import LATEST, NONE, parse_version_spec, satisfies

_MOST_FAULTS = 5


@dataclass(frozen=True)
class Check:
    kind: str
    wanted: str
    got: str
    ok: bool

    @property
    def deviation(self) -> Deviation:
        return Deviation(self.kind, self.wanted, self.got)


def check_built_image(locked: LockedCell, facts: ImageInfo) -> list[Check]:
    cell, spec = locked.cell, locked.cell.spec
    axes = {"python": cell.python, "cuda": cell.cuda or locked.cuda}
    if "os" in cell.axes or not cell.settings.base:
        axes["os"] = locked.os
    axes |= {name: cell.axes[name] for name in (*cell.packages, *cell.absent)}
    if spec:  # its word stands over the matrix's
        axes |= {name: text for name, text in spec.pins.items() if name in cell.packages}
        axes |= {name: text for name, text in spec.installed.items() if text != LATEST or name in cell.absent}
        axes |= derive_axes(spec.uri)
    checks = list(_axes(axes, cell.framework, facts))
    nvcc = truncate_to_minor(cell.axes.get("toolkit-cuda", axes["cuda"]))
    if nvcc != CPU and choose_toolkit(locked) == "devel":
        checks.append(Check("nvcc", nvcc, facts.nvcc or NONE, facts.nvcc == nvcc))
    checks.append(_all("lock", "every pin", _differing(locked.releases, facts.packages)))
    checks.append(_all("pip-check", "clean", ["no pip"] if facts.pip_complaints is None else facts.pip_complaints))
    return [*checks, *(_conventions(spec, facts) if spec else ())]


def check_extended_image(locked: LockedCell, before: ImageInfo, after: ImageInfo) -> list[Check]:
    """The image is its own spec, but for what a DLC's tag states and what the cell names."""
    cell = locked.cell
    named = {name: cell.axes[name] for name in (*cell.packages, *cell.absent) if name not in cell.implied}
    complaints = [line for line in after.pip_complaints or () if line not in (before.pip_complaints or ())]
    return [
        *_axes(infer_image_axes(str(cell.image)) | named, cell.framework, after),
        _all("moved", "nothing", _differing(list_preserved_packages(cell, before), after.distributions)),
        _all("pip-check", "no new complaint", complaints),
    ]


def _axes(axes: Mapping[str, str], framework: str | None, facts: ImageInfo) -> Iterator[Check]:
    if "os" in axes:
        yield Check("os", axes["os"], facts.os, axes["os"] == facts.os)
    if "python" in axes:
        yield Check("python", axes["python"], facts.python, f"{facts.python}.".startswith(f"{axes['python']}."))
    for name in filter(is_package, axes):
        asked, got = parse_version_spec(axes[name]), facts.packages.get(name, NONE)
        yield Check(
            name, asked.text, got, asked.text == got if NONE in (asked.text, got) else satisfies(got, asked.specifier)
        )
    built_for = facts.framework_cuda.get(framework or "")
    # TensorFlow's one wheel serves the CPU too, and its newest no longer say which CUDA they are for.
    if "cuda" in axes and (framework == "torch" or (built_for and axes["cuda"] != CPU)):
        yield Check("cuda", axes["cuda"], built_for or NONE, built_for == axes["cuda"])


def _conventions(spec: DlcSpec, facts: ImageInfo) -> Iterator[Check]:
    yield Check("processor", spec.architecture, facts.processor, spec.architecture == facts.processor)
    yield _all("environment", "the DLC's", _unequal(build_dlc_environment(spec), facts.env))
    yield _all("labels", "the DLC's", _unequal(build_dlc_labels(spec), facts.labels))
    yield _all("layout", "/opt/ml", [f"no {path}" for path in DLC_DIRECTORIES if path not in facts.folders])
    # From 3.7 the backport hides the standard module.
    backport = "dataclasses" in facts.packages and split_version(facts.python.rpartition(".")[0]) >= (3, 7)
    yield _all("leftovers", NONE, [*facts.litter, *["the dataclasses backport"] * backport])


def _differing(wanted_versions: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    return [
        f"{name} {found.get(name, 'missing')}, not {version}"
        for name, version in wanted_versions.items()
        if name not in found or not satisfies(found[name], f"=={version}")
    ]


def _unequal(expected: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    differing = [name for name, value in expected.items() if found.get(name) != value]
    return [f"{name}={found[name]}" if name in found else f"no {name}" for name in differing]


def _all(kind: str, expected: str, faults: Sequence[str]) -> Check:
    more = [f"and {len(faults) - _MOST_FAULTS} more"] * (len(faults) > _MOST_FAULTS)
    return Check(kind, expected, "; ".join([*faults[:_MOST_FAULTS], *more]) or expected, not faults)

"""The cell of the `host` runtime: the matrix's settings, on the versions that are installed."""

import contextlib
import dataclasses
from collections.abc import Sequence

from packaging.requirements import Requirement

from dlc_matrix.catalog.frameworks import CPU
from dlc_matrix.errors import CellError, HostError
from dlc_matrix.host.architecture import host_architecture
from dlc_matrix.host.installed import InstalledPython, find_installed_python, forget_installed_pythons
from dlc_matrix.locking.model import LockedCell, Pin, Target
from dlc_matrix.matrix.axes import ENV_PREFIX, sort_axes
from dlc_matrix.matrix.cell import Cell, add_id_suffix, make_cell_id
from dlc_matrix.matrix.selection import Selection, assign_baselines
from dlc_matrix.matrix.versions import parse_version_spec
from dlc_matrix.projects.metadata import read_build_system
from dlc_matrix.projects.model import DeclaredDependencies, Installation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.text import join_names
from dlc_matrix.workflows.project import Plan, Project, make_strict

_HARDWARE = ("gpus", "gpu-model")
# These settings decide how an image is built or where it runs, so the host runtime has no use for them.
_IMAGE_SETTINGS = frozenset({"as-of", "base", "toolkit", "apt", "setup", "registry", "runs-on", "kubernetes"})


def plan_installed_cells(project: Project, selection: Selection, *, strict: bool) -> Plan:
    """Cells that differ only in their versions become one."""
    forget_installed_pythons()
    found: dict[str, LockedCell | CellError] = {}
    cells: list[Cell] = []
    for original in _fitting_first(project.combinations(selection)):
        cell = _renamed(original)
        if cell.id in found:
            continue
        try:
            installed = find_installed_python(original.framework)
            cell = _as_installed(project.overridden(_as_installed(cell, installed)), installed)
            cell = _with_baselines(project, make_strict(cell) if strict else cell, original)
            outcome: LockedCell | CellError = _locked(project, cell, installed)
        except CellError as problem:
            outcome = problem
        if not any((cell.axes, cell.settings) == (other.axes, other.settings) for other in cells):
            found[cell.id] = outcome
            cells.append(cell)
    return project.plan_of(cells, found)


def _with_baselines(project: Project, cell: Cell, original: Cell) -> Cell:
    """As the matrix means them, under the ids that they have here."""
    if not any(gate.drift for gate in cell.settings.gates):
        return cell
    everything = project.combinations(Selection(everything=True))
    here = {other.id: _renamed(other).id for other in everything}
    gates = []
    for gate in cell.settings.gates:
        if gate.drift and gate.baseline not in here.values():
            alone = dataclasses.replace(original, settings=dataclasses.replace(cell.settings, gates=(gate,)))
            meant = str(assign_baselines([alone], everything, str(project.file))[0].settings.gates[0].baseline)
            # One that differs only in its versions is not here, and the cell must not stand in for it.
            gate = dataclasses.replace(
                gate, baseline=meant if here[meant] == cell.id and meant != original.id else here[meant]
            )
        gates.append(gate)
    return dataclasses.replace(cell, settings=dataclasses.replace(cell.settings, gates=tuple(gates)))


def _fitting_first(cells: Sequence[Cell]) -> list[Cell]:
    """Of a CPU cell and a CUDA cell, the one that the installed build is for decides whether a GPU is needed."""

    def misfit(cell: Cell) -> bool:
        try:
            return cell.cpu_build != (find_installed_python(cell.framework).torch_cuda == CPU)
        except HostError:
            return True

    return sorted(cells, key=lambda cell: (cell.settings.platform not in (None, host_architecture()), misfit(cell)))


def _renamed(cell: Cell) -> Cell:
    named = tuple(axis for axis in cell.named if axis in _HARDWARE or axis.startswith(ENV_PREFIX))
    identity = make_cell_id(f"{cell.table}-host" if cell.table else "host", {axis: cell.axes[axis] for axis in named})
    entry = cell.entry
    if entry:
        # Entries that differ only in what is installed become one cell.
        entry = dataclasses.replace(entry, shown=bool(entry.varied - _IMAGE_SETTINGS))
        identity = add_id_suffix(identity, entry.label) if entry.shown else identity
    # The count is kept, so that a CUDA cell does not pass on a build for the CPU.
    axes = {**cell.axes, "gpus": cell.gpus}
    return dataclasses.replace(cell, id=identity, named=named, axes=axes, error=None, entry=entry)


def _as_installed(cell: Cell, installed: InstalledPython) -> Cell:
    if missing := [name for name in cell.packages if name not in installed.packages and name not in cell.implied]:
        raise HostError(
            ReasonCode.NOT_INSTALLED, f"{installed.executable} lacks {join_names(missing)}; install what the cell names"
        )
    axes = {axis: value for axis, value in cell.axes.items() if axis in _HARDWARE or axis.startswith(ENV_PREFIX)}
    versions = {
        name: installed.packages[name].partition("+")[0] for name in cell.packages if name in installed.packages
    }
    axes |= {name: parse_version_spec(f"=={version}").text for name, version in versions.items()}
    axes["python"] = installed.python
    if cell.framework == "torch" and installed.torch_cuda:
        axes["cuda"] = installed.torch_cuda
    return dataclasses.replace(cell, axes={axis: axes[axis] for axis in sort_axes(axes)}, options={})


def _lacks_backend(project: Project, path: str, installed: InstalledPython) -> bool:
    """Build isolation needs the network, so it is used only for a backend that is not installed."""
    requires = () if path.endswith(".whl") else read_build_system(project.root, path).requires or ()
    return any(Requirement(text).name.lower() not in installed.packages for text in requires)


def _locked(project: Project, cell: Cell, installed: InstalledPython) -> LockedCell:
    installation = Installation(history=".git" in cell.settings.copy)
    if cell.settings.project:
        folder = cell.settings.project.partition("[")[0]
        system = read_build_system(project.root, folder)
        lacking = _lacks_backend(project, folder, installed)
        installation = Installation(folder, lacking, installation.history or system.version_from_git)
    with contextlib.suppress(CellError):  # this runtime locks nothing, so it can do without the dependencies
        local = project.declarations.for_cell(cell).installation.local
        local = tuple(one._replace(isolated=_lacks_backend(project, one.path, installed)) for one in local)
        installation = dataclasses.replace(installation, local=local)
    pins = tuple(Pin(name, version) for name, version in installed.packages.items())
    target = Target(host_architecture(), "", installed.python)
    return LockedCell(
        cell, target, "", cell.cuda or CPU, pins, declared=DeclaredDependencies(installation=installation)
    )

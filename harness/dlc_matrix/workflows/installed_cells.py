"""Plans cells for a runtime without a lock. They keep the matrix's settings, but use the installed versions."""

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
_IMAGE_SETTINGS = frozenset({"as-of", "base", "toolkit", "apt", "setup", "registry", "runs-on", "kubernetes", "slurm"})


def plan_installed_cells(project: Project, selection: Selection, *, strict: bool) -> Plan:
    """Return the plan, in which cells that differ only in their versions are merged into one."""
    forget_installed_pythons()
    outcomes: dict[str, LockedCell | CellError] = {}
    cells: list[Cell] = []
    for original in _sort_matching_first(project.combinations(_translate_ids(project, selection))):
        cell = _rename(original)
        if cell.id in outcomes:
            continue
        try:
            installed = find_installed_python(original.framework)
            cell = _use_installed_versions(project.overridden(_use_installed_versions(cell, installed)), installed)
            cell = _assign_baselines(project, make_strict(cell) if strict else cell, original)
            outcome: LockedCell | CellError = _lock_installed(project, cell, installed)
        except CellError as error:
            outcome = error
        if not any((cell.axes, cell.settings) == (other.axes, other.settings) for other in cells):
            outcomes[cell.id] = outcome
            cells.append(cell)
    return project.plan_of(cells, outcomes)


def list_named_cells(project: Project, selection: Selection) -> set[str]:
    """Return the ids, as they are here, of the cells that the selection names exactly."""
    named = _translate_ids(project, selection)
    return {_rename(cell).id for cell in project.combinations(named) if cell.id in named.patterns}


def _translate_ids(project: Project, selection: Selection) -> Selection:
    """Let a cell be selected by the id that it has here, which is the one that the reports show."""
    if not selection.patterns:
        return selection
    originals: dict[str, list[str]] = {}
    for cell in project.combinations(Selection(everything=True)):
        originals.setdefault(_rename(cell).id, []).append(cell.id)
    patterns = (found for pattern in selection.patterns for found in originals.get(pattern, [pattern]))
    return dataclasses.replace(selection, patterns=tuple(patterns))


def _assign_baselines(project: Project, cell: Cell, original: Cell) -> Cell:
    """Find each drift gate's baseline in the original matrix, and translate its id to that of the merged cell."""
    if not any(gate.drift for gate in cell.settings.gates):
        return cell
    everything = project.combinations(Selection(everything=True))
    new_ids = {other.id: _rename(other).id for other in everything}
    gates = []
    for gate in cell.settings.gates:
        if gate.drift and gate.baseline not in new_ids.values():
            with_one_gate = dataclasses.replace(original, settings=dataclasses.replace(cell.settings, gates=(gate,)))
            baseline = str(
                assign_baselines([with_one_gate], everything, str(project.file))[0].settings.gates[0].baseline
            )
            # A baseline that was merged into this cell keeps its old id, so the cell is not compared with itself.
            gate = dataclasses.replace(
                gate,
                baseline=baseline if new_ids[baseline] == cell.id and baseline != original.id else new_ids[baseline],
            )
        gates.append(gate)
    return dataclasses.replace(cell, settings=dataclasses.replace(cell.settings, gates=tuple(gates)))


def _sort_matching_first(cells: Sequence[Cell]) -> list[Cell]:
    """Put the cells that match the installed build first. The first of a merged group decides if it needs a GPU."""

    def is_mismatch(cell: Cell) -> bool:
        try:
            return cell.cpu_build != (find_installed_python(cell.framework).torch_cuda == CPU)
        except HostError:
            return True

    return sorted(
        cells, key=lambda cell: (cell.settings.platform not in (None, host_architecture()), is_mismatch(cell))
    )


def _rename(cell: Cell) -> Cell:
    named = tuple(axis for axis in cell.named if axis in _HARDWARE or axis.startswith(ENV_PREFIX))
    cell_id = make_cell_id(f"{cell.table}-host" if cell.table else "host", {axis: cell.axes[axis] for axis in named})
    entry = cell.entry
    if entry:
        # Entries that differ only in what is installed become one cell.
        entry = dataclasses.replace(entry, shown=bool(entry.varied - _IMAGE_SETTINGS))
        cell_id = add_id_suffix(cell_id, entry.label) if entry.shown else cell_id
    # The GPU count is kept, so that a CUDA cell does not pass on a build for the CPU.
    axes = {**cell.axes, "gpus": cell.gpus}
    return dataclasses.replace(cell, id=cell_id, named=named, axes=axes, error=None, entry=entry)


def _use_installed_versions(cell: Cell, installed: InstalledPython) -> Cell:
    if missing := [name for name in cell.packages if name not in installed.packages and name not in cell.implied]:
        raise HostError(
            ReasonCode.NOT_INSTALLED, f"{installed.executable} lacks {join_names(missing)}; install what the cell names"
        )
    if cell.settings.coverage and "coverage" not in installed.packages:
        raise HostError(
            ReasonCode.NOT_INSTALLED, f"{installed.executable} lacks coverage; install it, or set coverage = false"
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


def _lock_installed(project: Project, cell: Cell, installed: InstalledPython) -> LockedCell:
    installation = Installation(history=".git" in cell.settings.copy)
    if cell.settings.project:
        directory = cell.settings.project.partition("[")[0]
        system = read_build_system(project.root, directory)
        isolated = _lacks_backend(project, directory, installed)
        installation = Installation(directory, isolated, installation.history or system.version_from_git)
    with contextlib.suppress(CellError):  # this runtime locks nothing, so it can do without the dependencies
        local = project.declarations.for_cell(cell).installation.local
        local = tuple(one._replace(isolated=_lacks_backend(project, one.path, installed)) for one in local)
        installation = dataclasses.replace(installation, local=local)
    pins = tuple(Pin(name, version) for name, version in installed.packages.items())
    target = Target(host_architecture(), "", installed.python)
    return LockedCell(
        cell, target, "", cell.cuda or CPU, pins, declared=DeclaredDependencies(installation=installation)
    )

"""Locks a cell in two steps: it chooses a version for each axis, and then resolves all packages with those pinned.

An axis therefore never changes silently. Another requirement either holds it back, which adds a note to the results, or
conflicts with it.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from dlc_matrix.catalog.frameworks import CPU, find_release
from dlc_matrix.catalog.specs import derive_axes
from dlc_matrix.errors import ALLOW_SUBSTITUTES, BuildError, CellError, HostError
from dlc_matrix.host.architecture import host_architecture
from dlc_matrix.host.network import mask_logins
from dlc_matrix.locking.chooser import CellChooser, Chooser
from dlc_matrix.locking.model import Conflict, LockedCell, ResolveRequest, Target
from dlc_matrix.locking.notes import list_notes, list_unmet_declarations, list_warnings
from dlc_matrix.locking.request import build_request, choose_torch_index, detect_cuda, get_project_versions
from dlc_matrix.locking.resolver import Resolver, make_conflict_error
from dlc_matrix.matrix.cell import Cell, Deviation, choose_os
from dlc_matrix.matrix.product import add_implied_axes
from dlc_matrix.matrix.versions import LATEST, parse_version_spec, satisfies
from dlc_matrix.projects.declarations import Declarations
from dlc_matrix.projects.model import DeclaredDependencies
from dlc_matrix.reasons import ReasonCode

T = TypeVar("T")


class Locker:
    def __init__(self, resolver: Resolver, declarations: Declarations, platform: str | None = None) -> None:
        self._resolver = resolver
        self._declarations = declarations
        self._platform = platform or host_architecture()
        self.chooser = Chooser(resolver, declarations, self._platform)

    def lock(self, cell: Cell, *, floating: Collection[str] = (), trusted: Mapping[str, str] = {}) -> LockedCell:
        """Return the cell with all of its packages pinned.

        No version is chosen in advance for the `floating` packages, so they adapt to the others. The `trusted` versions
        are kept where possible, even if they break a known limit.
        """
        if cell.error:
            raise cell.error
        declared = self._declarations.for_cell(cell)
        if not cell.image and (earlier := self._reuse_first_rules_lock(cell, declared)):
            return earlier
        if declared.error:
            raise declared.error
        cell = self._declarations.add_project_indexes(cell)
        if cell.image:  # An existing image has no pins, and its contents are unknown until it is pulled.
            target = Target(cell.settings.platform or self._platform, "", "")
            return LockedCell(cell, target, "", CPU, (), declared=declared, warnings=declared.warnings)
        cell = _add_unisolated_packages(cell, declared)
        chooser = self.chooser.for_cell(cell)
        request = self._build_request(cell, declared, chooser, floating)
        return self._resolve(
            cell, declared, chooser, request, {**get_project_versions(declared, request.target), **trusted}
        )

    def install_or_substitute(self, locked: LockedCell, install: Callable[[LockedCell], T]) -> T:
        """Call `install`. If it fails because PyTorch's index is unreachable, call it again with a substitute.

        The locked build is always tried first, because its image may already exist.
        """
        try:
            return install(locked)
        except HostError as error:
            if error.code != ReasonCode.NO_INDEX or not (substitute := self._find_substitute(locked)):
                raise
        return install(substitute)

    def _find_substitute(self, locked: LockedCell) -> LockedCell | None:
        """Return the cell with the default index's build of torch, if that is allowed and its own is unreachable."""
        cell, request = locked.cell, locked.request
        if not (request and cell.settings.substitutes):
            return None
        pins = self._resolver.find_substitute(request, cell, locked.pins)
        if pins is None:
            return None
        cuda = detect_cuda(cell, pins, locked.target.platform)
        if cuda == locked.cuda:
            deviation = Deviation("index", str(request.index), "the default index")
        else:
            deviation = Deviation("cuda", locked.cuda, cuda)
        return dataclasses.replace(locked, cuda=cuda, pins=pins, deviations=(deviation,))

    def _reuse_first_rules_lock(self, cell: Cell, declared: DeclaredDependencies) -> LockedCell | None:
        """Release 0.1.0 ignored some project settings. Its lock entries stay valid until `lock --upgrade` is run."""
        stored = self._resolver.find_first_rules_requests(cell)
        if not (stored and (first_declared := self._declarations.read_as_first_release(cell))):
            return None
        chooser = self.chooser.for_cell(cell)
        request = self._build_request(cell, first_declared, chooser, ())
        if request not in stored:
            return None
        locked = self._resolve(cell, first_declared, chooser, request, {})
        unmet = list_unmet_declarations(locked, declared, self._declarations.add_project_indexes(cell).indexes)
        warnings = (*declared.warnings, *unmet, *locked.warnings)
        return dataclasses.replace(locked, warnings=tuple(dict.fromkeys(warnings)))

    def _build_request(
        self, cell: Cell, declared: DeclaredDependencies, chooser: CellChooser, floating: Collection[str]
    ) -> ResolveRequest:
        chosen = {name: chooser.choose_version(name) for name in cell.packages if name not in floating}
        _check_against_spec(cell, chosen)
        framework = chosen.get(cell.framework or "")
        target = chooser.choose_target(framework)
        _check_python(declared, target)
        axes = {name: chooser.get_requirement(name, floating=name in floating) for name in cell.packages}
        return build_request(cell, declared, target, choose_torch_index(cell, framework, target.platform), axes)

    def _resolve(
        self,
        cell: Cell,
        declared: DeclaredDependencies,
        chooser: CellChooser,
        request: ResolveRequest,
        trusted: Mapping[str, str],
    ) -> LockedCell:
        target = request.target
        resolution = self._resolver.get_resolution(request, cell, trusted=trusted)
        if isinstance(resolution.result, Conflict):
            raise make_conflict_error(resolution.result, cell, target, declared.origins)
        cuda = detect_cuda(cell, resolution.result, target.platform)
        deviations = () if cell.cuda in (None, cuda) else (Deviation("cuda", str(cell.cuda), cuda),)
        if deviations and not cell.settings.substitutes:
            raise self._wrong_build_error(cell, request, cuda)
        os = choose_os(cell, chooser.choose_version(cell.framework) if cell.framework in chooser.choices else None)
        locked = LockedCell(cell, target, os, cuda, resolution.result, deviations, declared, request=request)
        return dataclasses.replace(locked, notes=list_notes(locked, chooser.choices), warnings=list_warnings(locked))

    def _wrong_build_error(self, cell: Cell, request: ResolveRequest, actual_cuda: str) -> CellError:
        release = find_release(cell.framework, cell.packages[str(cell.framework)].minor)
        if release and release.lacks(cell.cuda):
            return BuildError(
                ReasonCode.NO_SUCH_BUILD,
                f"only AWS's image has {cell.framework} {release.minor} for CUDA {cell.cuda}; run in it with "
                f'image = "…", or {ALLOW_SUBSTITUTES} to use the public build for CUDA {actual_cuda}',
            )
        index_url = mask_logins(self._resolver.get_network(cell).index_url(request.index)) if request.index else None
        cause = f"{index_url} is unreachable, and the" if index_url else "the"
        return HostError(
            ReasonCode.NO_INDEX,
            f'{cause} default index has {cell.framework} for cuda = "{actual_cuda}", not "{cell.cuda}"; '
            f"point indexes.pytorch at a mirror, or {ALLOW_SUBSTITUTES} to use that build",
        )


def _add_unisolated_packages(cell: Cell, declared: DeclaredDependencies) -> Cell:
    """Treat each package that the project builds without isolation as if the matrix had set that option."""
    needed = {dependency.requirement.name for dependency in declared.dependencies if not dependency.constraint}
    names = [name for name in declared.unisolated if name in needed and name not in cell.absent]
    if not names:
        return cell
    options = {name: dataclasses.replace(cell.get_options(name), isolated=False) for name in names}
    return add_implied_axes(
        dataclasses.replace(cell, options={**cell.options, **options}), dict.fromkeys(names, LATEST)
    )


def _check_against_spec(cell: Cell, chosen: Mapping[str, str]) -> None:
    """Reject versions that differ from the DLC's. `verify` would also find them, but only after the build."""
    if not cell.spec or cell.settings.substitutes:
        return
    stated = {
        name: parse_version_spec(text).specifier for name, text in derive_axes(cell.spec.uri).items() if name in chosen
    }
    for name, specifier in {**cell.spec.pins, **stated}.items():
        if name in chosen and not satisfies(chosen[name], specifier):
            raise BuildError(
                ReasonCode.OFF_SPEC,
                f"{cell.spec.name} has {name}{specifier}, and {cell.places[name]} asks for {chosen[name]}; "
                f"remove that, or {ALLOW_SUBSTITUTES} to run it as a deviation",
            )


def _check_python(declared: DeclaredDependencies, target: Target) -> None:
    if declared.project and not satisfies(target.python, declared.project.python):
        raise BuildError(
            ReasonCode.CONFLICT,
            f"{declared.project.origin} needs Python {declared.project.python}, and the cell has {target.python}; "
            "change python, or exclude this cell",
        )

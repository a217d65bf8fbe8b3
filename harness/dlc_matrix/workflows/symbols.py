"""The `api` command: the releases that have one symbol, or everything that a project uses."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

from packaging.utils import InvalidName, canonicalize_name

from dlc_matrix.catalog.modules import list_modules, list_providers
from dlc_matrix.errors import UsageError
from dlc_matrix.host.network import Network
from dlc_matrix.starting.code import list_python_files
from dlc_matrix.symbols.history import History
from dlc_matrix.symbols.model import Symbol
from dlc_matrix.symbols.ranges import UsageReport, find_ranges, list_required
from dlc_matrix.symbols.releases import Releases
from dlc_matrix.symbols.search import find_histories
from dlc_matrix.symbols.syntax import parse
from dlc_matrix.symbols.usage import Use, find_uses
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import pluralize
from dlc_matrix.workflows.progress import Progress
from dlc_matrix.workflows.project import Project

# Larger files are generated code or data.
_MAX_FILE_SIZE = 2 * 2**20


@dataclass(frozen=True)
class ScanRequest:
    root: Path
    paths: tuple[Path, ...] = ()  # If there are any, only the files in them are scanned.
    every_release: bool = False


def list_releases(package: str, matrix_file: Path, cancellation: Cancellation) -> Releases:
    """Use the indexes under [defaults] if the matrix exists, and the user's own otherwise."""
    try:
        name = canonicalize_name(package, validate=True)
    except InvalidName:
        raise UsageError(f'"{package}" is not the name of a package; give the name that pip takes') from None
    if matrix_file.exists():
        project = Project(matrix_file, cancellation)
        network = project.network().with_indexes(project.default_indexes)
    else:
        network = Network.from_environment(matrix_file.absolute().parent)
    releases = Releases(name, network, cancellation)
    if not releases.versions:
        provider = next((one for one in list_providers(package.partition(".")[0]) if one != name), None)
        fix = f'did you mean "{provider}"?' if provider else "check the package's name, which comes before the symbol"
        raise UsageError(f"the index has no final release of {package}; {fix}")
    return releases


def find_history(releases: Releases, symbol: Symbol, progress: Progress, *, every_release: bool) -> History:
    with progress.task(f"looking for {symbol} in the releases of {releases.name}") as report:
        history = find_histories(releases, [symbol], every_release=every_release, report=report)[symbol]
    modules = releases.list_top_level_modules()
    if not history.present and modules and symbol.path.partition(".")[0] not in modules:
        top_level = next((one for one in list_modules(releases.name) if one in modules), modules[0])
        progress.warn(f"a symbol starts with the module that you import, and {releases.name} provides {top_level}")
    return history


def scan_project(releases: Releases, request: ScanRequest, progress: Progress) -> UsageReport:
    modules = {*list_modules(releases.name), *releases.list_top_level_modules()}
    uses = list(_find_project_uses(request, modules, progress))
    symbols = list_required(uses)
    with progress.task(f"looking for {pluralize(len(symbols), 'symbol')} in the releases of {releases.name}") as report:
        histories = find_histories(releases, symbols, every_release=request.every_release, report=report)
    return find_ranges(uses, histories, releases.versions)


def _find_project_uses(request: ScanRequest, modules: Collection[str], progress: Progress) -> Iterator[Use]:
    files = sorted(list_python_files(request.root))
    # A wheel may ship a directory such as "tests" by mistake, and the project's own one hides it.
    own = {path.parts[path.parts[0] == "src" and len(path.parts) > 1].removesuffix(".py") for path in files}
    modules = {one for one in modules if one not in own or list_providers(one)}
    for path in request.paths:
        if not any((request.root / file).is_relative_to(path.resolve()) for file in files):
            raise UsageError(f"{path} has none of the Python files of the project in {request.root}; check --path")
    for file in files:
        path = request.root / file
        if request.paths and not any(path.is_relative_to(one.resolve()) for one in request.paths):
            continue
        with contextlib.suppress(FileNotFoundError):  # A broken link.
            try:
                yield from _scan_file(path, str(file), modules)
            except (SyntaxError, ValueError, LookupError, RecursionError, PermissionError) as error:
                progress.warn(f"{file} is left out, because it cannot be read: {error}")


def _scan_file(path: Path, name: str, modules: Collection[str]) -> list[Use]:
    if path.stat().st_size > _MAX_FILE_SIZE:
        raise ValueError(f"it is larger than {_MAX_FILE_SIZE // 2**20} MiB")
    content = path.read_bytes() if path.is_file() else b""
    if not any(module.encode() in content for module in modules):
        return []
    return find_uses(parse(decode_source(content)), name, modules)

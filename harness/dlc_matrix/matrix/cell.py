"""A cell, which is one combination of versions with its settings, and the id that names it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

from dlc_matrix.catalog.base_images import choose_default_os
from dlc_matrix.catalog.frameworks import (
    CPU,
    DEFAULT_PYTHON,
    FRAMEWORKS,
    X86_64,
    choose_default_python,
    defaults_to_cpu,
    find_release,
)
from dlc_matrix.catalog.specs import DlcSpec, load_spec
from dlc_matrix.catalog.tables import truncate_to_minor
from dlc_matrix.errors import CellError
from dlc_matrix.matrix.axes import ENTRY_AXIS, ENV_PREFIX, IMAGE_AXES, is_package, sort_axes
from dlc_matrix.matrix.keys import key_name
from dlc_matrix.matrix.settings import Settings
from dlc_matrix.matrix.values import NOW
from dlc_matrix.matrix.versions import (
    DEFAULT_OPTIONS,
    NONE,
    OLDEST,
    PackageOptions,
    VersionSpec,
    narrow_to_pin,
    parse_version_spec,
)
from dlc_matrix.util.text import digest


@dataclass(frozen=True)
class Entry:
    """The entry of `one-of` that a cell comes from."""

    number: int  # Its position in the list, from 1.
    name: str | None = None
    # The keys of the settings in which the table's entries differ.
    varied: frozenset[str] = frozenset()
    # Whether plans and reports show the entry, because the axes alone do not say how the table's cells differ.
    shown: bool = False

    @property
    def label(self) -> str:
        return self.name or str(self.number)


@dataclass(frozen=True)
class Cell:
    id: str
    axes: Mapping[str, str]
    settings: Settings = field(default_factory=Settings)
    table: str | None = None
    default: bool = True
    # The axes that are part of the id.
    named: tuple[str, ...] = ()
    # The axes whose values come from the cell's DLC or image instead of from the matrix.
    implied: frozenset[str] = frozenset()
    # The options of the packages that were written as a table.
    options: Mapping[str, PackageOptions] = field(default_factory=dict)
    # Where each axis is set, as "file:line".
    places: Mapping[str, str] = field(default_factory=dict, compare=False)
    # This is set if a condition needed a version that could not be looked up. The settings may then be incomplete.
    error: CellError | None = field(default=None, compare=False)
    # Sentences that every report shows with the cell, such as the one that names a --with override.
    notes: tuple[str, ...] = ()
    entry: Entry | None = None
    # The axes that --with sets, with the values as they were given. In `axes`, a local directory is a git URL.
    replaced: Mapping[str, str] = field(default_factory=dict)
    # The position of its table in the matrix, which tells unnamed tables apart.
    table_number: int = field(default=0, compare=False)

    @property
    def names(self) -> tuple[str, ...]:
        """The names that select the cell: its table's, its entry's, and the two joined as they are in its id."""
        own = [name for name in (self.table, self.entry.name if self.entry else None) if name]
        return (*own, "-".join(own)) if len(own) > 1 else tuple(own)

    @property
    def prefix(self) -> str | None:
        """The table's and the entry's names, with which the id starts."""
        return self.names[-1] if self.names else None

    @property
    def definition(self) -> dict[str, object]:
        """Every axis and setting by its key. Two cells with equal definitions run the same thing."""
        axes = {axis: (value, self.get_options(axis)) for axis, value in self.axes.items()}
        return {**axes, **{key_name(key): value for key, value in vars(self.settings).items()}}

    @property
    def baselines(self) -> tuple[str, ...]:
        """The ids of the other cells that its drift gates compare it with, once a plan has assigned them."""
        found = (str(gate.baseline) for gate in self.settings.gates if gate.drift)
        return tuple(dict.fromkeys(baseline for baseline in found if baseline != self.id))

    @cached_property
    def packages(self) -> dict[str, VersionSpec]:
        """The requested version of each package, restricted by the DLC's pins and by picked ranges."""
        ranges = {name: options.within for name, options in self.options.items() if options.within}
        pins = {**(self.spec.pins if self.spec else {}), **ranges}
        requested = {
            name: parse_version_spec(text) for name, text in self.axes.items() if is_package(name) and text != NONE
        }
        return {name: narrow_to_pin(value, pins[name]) if name in pins else value for name, value in requested.items()}

    def get_options(self, package: str) -> PackageOptions:
        return self.options.get(package, DEFAULT_OPTIONS)

    @property
    def indexes(self) -> dict[str, str]:
        inline = {options.index: options.address for options in self.options.values() if options.index}
        return {**self.settings.indexes, **{name: address for name, address in inline.items() if address}}

    @property
    def spec(self) -> DlcSpec | None:
        return load_spec(self.axes["dlc"]) if "dlc" in self.axes else None

    @property
    def image(self) -> str | None:
        return self.axes.get("image")

    @property
    def as_of(self) -> str | None:
        day = self.settings.as_of or (self.spec.as_of if self.spec else None)
        return None if day == NOW else day

    @property
    def absent(self) -> list[str]:
        """The packages that are set to "none"."""
        return [name for name, text in self.axes.items() if is_package(name) and text == NONE]

    @property
    def env(self) -> dict[str, str]:
        return {name.removeprefix(ENV_PREFIX): text for name, text in self.axes.items() if name.startswith(ENV_PREFIX)}

    @property
    def shown_axes(self) -> dict[str, str]:
        """The axes that plans and reports show.

        They omit variables that have the same value in all of a table's cells.
        """
        axes = {name: text for name, text in self.axes.items() if name in self.named or not name.startswith(ENV_PREFIX)}
        axes |= self.replaced
        return {**axes, ENTRY_AXIS: self.entry.label} if self.entry and self.entry.shown else axes

    @cached_property
    def framework(self) -> str | None:
        return next((name for name in FRAMEWORKS if name in self.packages), None)

    @property
    def python(self) -> str:
        if "python" in self.axes:
            return self.axes["python"]
        framework = self.framework
        if framework is None:
            return DEFAULT_PYTHON
        return choose_default_python(framework, self.packages[framework].specifier, self.planned_platform)

    @property
    def planned_platform(self) -> str:
        """The platform to look up in the catalog.

        It never depends on this machine, so all runners make the same plan.
        """
        return self.settings.platform or X86_64

    @property
    def cuda(self) -> str | None:
        """The CUDA version as "major.minor", or "cpu". None means whatever the framework's default build has."""
        if "cuda" in self.axes:
            return truncate_to_minor(self.axes["cuda"])
        return None if self.framework in ("torch", "tensorflow") else CPU

    @property
    def cpu_build(self) -> bool:
        """Whether the cell is known to have no CUDA build of a framework. On Arm, PyPI's wheel is often a CPU build."""
        if self.cuda is not None or self.framework is None or self.image or self.get_options(self.framework).index:
            return self.cuda == CPU
        return defaults_to_cpu(self.framework, self.packages[self.framework].specifier, self.planned_platform)

    @property
    def toolkit(self) -> str | None:
        """The kind of CUDA toolkit that the matrix asks for, if it asks for one."""
        return self.settings.toolkit or ("devel" if "toolkit-cuda" in self.axes else None)

    @property
    def gpus(self) -> str:
        return self.axes.get("gpus", "0" if self.cpu_build and "gpu-model" not in self.axes else "1")


# Returns the release to use for a cell's package. It raises CellError if there is none or the index is unreachable.
ChooseVersion = Callable[[Cell, str], str]
# Returns the versions that a package's `pick` expands to. It raises CellError in the same cases.
PickVersions = Callable[[Cell, str], Sequence[str]]


@dataclass(frozen=True)
class Deviation:
    """A difference between what the matrix asked for and what actually ran."""

    kind: str  # "base", "cuda", "gpus", or the name of a check of `verify`.
    wanted: str
    got: str

    def __str__(self) -> str:
        return f"{self.kind}: wanted {self.wanted}, got {self.got}"


def choose_os(cell: Cell, framework_version: str | None) -> str:
    """Return the operating system of the cell's base image."""
    release = find_release(cell.framework, framework_version, cell.planned_platform)
    cuda = cell.axes.get("toolkit-cuda") or cell.axes.get("cuda") or (release.default_cuda if release else CPU)
    return cell.axes.get("os") or choose_default_os(None if cuda == CPU else cuda)


MAX_ID_LENGTH = 128  # This is Docker's limit for a tag.
_OPERATORS = {">=": "ge", "<=": "le", "==": "eq", "!=": "ne", "~=": "like", ">": "gt", "<": "lt", ",": "-"}


def make_cell_id(prefix: str | None, axes: Mapping[str, str]) -> str:
    """Return a readable id that is also valid as an image tag, a file name and an artifact name."""
    parts = [_format_id_part(axis, axes[axis]) for axis in sort_axes(axes)]
    return _shorten_id("-".join([prefix, *parts] if prefix else parts) or "default")


def add_id_suffix(identifier: str, suffix: str) -> str:
    return _shorten_id(f"{identifier}-{suffix}")


def _shorten_id(identifier: str) -> str:
    return (
        identifier
        if len(identifier) <= MAX_ID_LENGTH
        else f"{identifier[: MAX_ID_LENGTH - 9]}-{digest(identifier, length=8)}"
    )


@cache
def _format_id_part(axis: str, value: str) -> str:
    if axis in ("os", "platform") or (axis, value) == ("cuda", CPU):
        return value
    if axis in IMAGE_AXES:
        return _format_image_part(axis, value)
    if axis.startswith(ENV_PREFIX):
        # The value is made lower case, or two ids could share a directory on a case-insensitive file system.
        return f"{axis.removeprefix(ENV_PREFIX)}-{_sanitize(value)}"
    if axis in ("gpu-model", "resolution"):
        return _sanitize(value.lower().replace(" ", "-"))
    if git := is_package(axis) and parse_version_spec(value).git:
        revision = re.sub(r"[^a-z0-9.]+", "_", (git.revision or "head").lower())[:20]
        return f"{axis}-git-{revision}-{digest(value, length=6)}"
    name = "py" if axis == "python" else axis
    if value != OLDEST:
        value = value.replace(OLDEST, f"{OLDEST}-")
    spelled = _sanitize(re.sub("|".join(_OPERATORS), lambda operator: _OPERATORS[operator[0]], value).replace("*", "x"))
    return f"{name}{spelled}" if spelled[0].isdigit() and not name[-1].isdigit() else f"{name}-{spelled}"


def _format_image_part(axis: str, reference: str) -> str:
    """The registry is omitted, so that moving to another region or to a mirror does not change the id."""
    name, _, sha = reference.partition("@sha256:")
    if axis == "dlc":
        return _sanitize(name.rpartition("/")[2].replace(":", "-"))
    path = re.sub(r"^(localhost|[^/]*[.:][^/]*)/", "", name)
    return _sanitize("-".join(filter(None, [axis, *re.split("[/:]", path), sha[:12]])))


def _sanitize(value: str) -> str:
    """Return the value if it is safe in an id. Otherwise return its safe characters and a hash that keeps it unique."""
    safe = re.sub(r"[^a-z0-9._-]+", "_", value.lower()).strip("._-")
    return value if safe and safe == value else f"{safe[:24]}_{digest(value, length=6)}"

"""One combination of versions, with everything the matrix says about it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from dlc_matrix.catalog.frameworks import CPU, DEFAULT_PYTHON, FRAMEWORKS, X86_64, default_python, defaults_to_cpu
from dlc_matrix.catalog.specs import Spec, spec_of
from dlc_matrix.catalog.tables import minor_of
from dlc_matrix.errors import CellError
from dlc_matrix.matrix.axes import ENTRY, ENV, is_package
from dlc_matrix.matrix.long_form import PLAIN, Options
from dlc_matrix.matrix.settings import Settings
from dlc_matrix.matrix.values import NOW
from dlc_matrix.matrix.versions import NONE, Wanted, narrowed, wanted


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
    # The axes that come from its DLC or image, and not from the matrix.
    implied: frozenset[str] = frozenset()
    # For the packages that were written in the long form.
    options: Mapping[str, Options] = field(default_factory=dict)
    # Where each axis was typed, as "file:line".
    places: Mapping[str, str] = field(default_factory=dict, compare=False)
    # Set when a rule needed a version that could not be had, so the settings may be incomplete.
    problem: CellError | None = field(default=None, compare=False)
    # Sentences that every report shows with the cell, such as the one that names a --with override.
    notes: tuple[str, ...] = ()
    entry: Entry | None = None
    # The axes that --with sets, each with its value as typed. A local folder is a git address in `axes`.
    replaced: Mapping[str, str] = field(default_factory=dict)

    @property
    def names(self) -> tuple[str, ...]:
        """The names that select the cell: its table's, its entry's, and the two joined as they are in its id."""
        own = [name for name in (self.table, self.entry.name if self.entry else None) if name]
        return (*own, "-".join(own)) if len(own) > 1 else tuple(own)

    @property
    def prefix(self) -> str | None:
        """The start of the id."""
        return self.names[-1] if self.names else None

    @property
    def definition(self) -> dict[str, object]:
        """Every axis and setting by its key. Two cells with equal definitions run the same thing."""
        axes = {axis: (value, self.options_of(axis)) for axis, value in self.axes.items()}
        return {**axes, **{key.replace("_", "-"): value for key, value in vars(self.settings).items()}}

    @cached_property
    def packages(self) -> dict[str, Wanted]:
        ranges = {name: options.within for name, options in self.options.items() if options.within}
        pins = {**(self.spec.pins if self.spec else {}), **ranges}
        typed = {name: wanted(text) for name, text in self.axes.items() if is_package(name) and text != NONE}
        return {name: narrowed(value, pins[name]) if name in pins else value for name, value in typed.items()}

    def options_of(self, package: str) -> Options:
        return self.options.get(package, PLAIN)

    @property
    def indexes(self) -> dict[str, str]:
        inline = {options.index: options.address for options in self.options.values() if options.index}
        return {**self.settings.indexes, **{name: address for name, address in inline.items() if address}}

    @property
    def spec(self) -> Spec | None:
        return spec_of(self.axes["dlc"]) if "dlc" in self.axes else None

    @property
    def image(self) -> str | None:
        return self.axes.get("image")

    @property
    def as_of(self) -> str | None:
        day = self.settings.as_of or (self.spec.as_of if self.spec else None)
        return None if day == NOW else day

    @property
    def absent(self) -> list[str]:
        return [name for name, text in self.axes.items() if is_package(name) and text == NONE]

    @property
    def env(self) -> dict[str, str]:
        return {name.removeprefix(ENV): text for name, text in self.axes.items() if name.startswith(ENV)}

    @property
    def shown_axes(self) -> dict[str, str]:
        """The axes for plans and reports: a variable that does not vary is only a setting there."""
        axes = {name: text for name, text in self.axes.items() if name in self.named or not name.startswith(ENV)}
        axes |= self.replaced
        return {**axes, ENTRY: self.entry.label} if self.entry and self.entry.shown else axes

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
        return default_python(framework, self.packages[framework].specifier, self.planned_platform)

    @property
    def planned_platform(self) -> str:
        """The platform whose tables apply. It never depends on this machine, so every runner makes the same plan."""
        return self.settings.platform or X86_64

    @property
    def cuda(self) -> str | None:
        """Major and minor, or "cpu"; None leaves it to the framework's default build."""
        if "cuda" in self.axes:
            return minor_of(self.axes["cuda"])
        return None if self.framework in ("torch", "tensorflow") else CPU

    @property
    def cpu_build(self) -> bool:
        """Whether the cell is known to have no CUDA build of a framework. On Arm, PyPI's wheel often is not one."""
        if self.cuda is not None or self.framework is None or self.image or self.options_of(self.framework).index:
            return self.cuda == CPU
        return defaults_to_cpu(self.framework, self.packages[self.framework].specifier, self.planned_platform)

    @property
    def toolkit(self) -> str | None:
        """The kind of CUDA toolkit that the matrix asks for, if it asks for one."""
        return self.settings.toolkit or ("devel" if "toolkit-cuda" in self.axes else None)

    @property
    def gpus(self) -> str:
        return self.axes.get("gpus", "0" if self.cpu_build and "gpu-model" not in self.axes else "1")


# The release that a cell's package comes to. Raises CellError when there is none, or no index to ask.
Choose = Callable[[Cell, str], str]
# The values that a package's `pick` comes to. It raises likewise.
Pick = Callable[[Cell, str], Sequence[str]]

"""Implements `--with NAME=VERSION`, which replaces the value of one axis in the selected cells."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from dlc_matrix.catalog.frameworks import FRAMEWORKS
from dlc_matrix.errors import UsageError
from dlc_matrix.matrix.axes import is_package, parse_axis_value, sort_axes
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.document import InvalidValueError
from dlc_matrix.matrix.versions import DEFAULT_OPTIONS, NONE, parse_version_spec
from dlc_matrix.util.text import join_names

# The axes that hold a version and are not packages.
_SYSTEM_AXES = ("python", "cuda", "toolkit-cuda")
_ALIASES = {"pytorch": "torch"}
# A requirement's own operators are accepted too, as in six==1.16.0, six>=1.16 and six @ git+https://….
_ARGUMENT = re.compile(
    r"(?P<name>[A-Za-z0-9][\w.-]*)\s*(?:\[(?P<extras>[\w\s,.-]*)\])?\s*(?:(?=[=<>!~]=|[<>])|[=@])\s*(?P<value>\S.*)",
    re.ASCII,
)


@dataclass(frozen=True)
class Replacement:
    axis: str
    value: str  # In the matrix's syntax. For a directory, it is empty until the directory has been copied.
    extras: tuple[str, ...] = ()
    directory: str | None = None  # The local directory, as it was given.

    @property
    def shown(self) -> str:
        return self.directory or self.value

    def __str__(self) -> str:
        """Return the replacement as an argument for --with."""
        extras = f"[{','.join(self.extras)}]" if self.extras else ""
        separator = "" if self.shown.startswith(("=", "<", ">", "!=", "~=")) else "="
        return f"{self.axis}{extras}{separator}{self.shown}"


def parse_replacements(arguments: Sequence[str]) -> tuple[Replacement, ...]:
    found: dict[str, Replacement] = {}
    for argument in arguments:
        try:
            replacement = _parse(argument.strip())
        except InvalidValueError as error:
            # Only the name is shown, because a URL in the argument may contain credentials.
            raise UsageError(f"--with {re.split('[=@:]', argument)[0]}: {error}") from None
        if (earlier := found.setdefault(replacement.axis, replacement)) != replacement:
            raise UsageError(f"--with gives both {earlier} and {replacement}; run the command once for each")
    return tuple(found.values())


def _parse(argument: str) -> Replacement:
    match = _ARGUMENT.fullmatch(argument)
    if not match:
        raise InvalidValueError("expected NAME=VERSION, such as transformers=4.57.1 or transformers=../transformers")
    name = canonicalize_name(match["name"])
    axis, value = _ALIASES.get(name, name), match["value"]
    extras = tuple(sorted({canonicalize_name(extra) for extra in re.findall(r"[\w.-]+", match["extras"] or "")}))
    if not is_package(axis):
        if axis not in _SYSTEM_AXES or extras:
            raise InvalidValueError(
                f"only a package, {join_names(_SYSTEM_AXES)} can be replaced; change this in the matrix"
            )
        return Replacement(axis, parse_axis_value(axis, value.removeprefix("==")))
    if re.match(r"(https?|ssh)://|git@", value):
        raise InvalidValueError('write a git URL in pip\'s syntax, such as "git+https://host/owner/name@main"')
    if not _is_path(value):
        return Replacement(axis, parse_axis_value(axis, value), extras)
    if axis in FRAMEWORKS:
        raise InvalidValueError(
            f"{axis} takes hours to build from a directory; use {axis}=nightly, or an image that has it"
        )
    return Replacement(axis, "", extras, directory=value)


def _is_path(value: str) -> bool:
    """A valid version is never taken as a path, so a directory named "latest" has to be written as "./latest"."""
    try:
        parse_version_spec(value)
    except InvalidValueError:
        return not value.lower().startswith("git+") and ("/" in value or Path(value).is_dir())
    return False


def replace_axes(cell: Cell, replacements: Sequence[Replacement]) -> Cell:
    """Apply the replacements.

    The cell keeps its id, so that it can be selected, sharded and compared with earlier runs.
    """
    axes, options = dict(cell.axes), dict(cell.options)
    for replacement in replacements:
        axis, value = replacement.axis, replacement.value
        axes[axis] = value
        if not is_package(axis):
            if cell.image:
                raise UsageError(f"--with {replacement}: the image of {cell.id} fixes its {axis}; select other cells")
            continue
        package_options = cell.get_options(axis)
        package_options = dataclasses.replace(
            package_options, pick=None, within="", extras=tuple(sorted({*package_options.extras, *replacement.extras}))
        )
        if parse_version_spec(value).git:
            package_options = dataclasses.replace(package_options, index=None, address=None)
        options[axis] = DEFAULT_OPTIONS if value == NONE else package_options
    replaced = [replacement.axis for replacement in replacements]
    return dataclasses.replace(
        cell,
        axes={axis: axes[axis] for axis in sort_axes(axes)},
        options={
            axis: package_options for axis, package_options in options.items() if package_options != DEFAULT_OPTIONS
        },
        implied=cell.implied.difference(replaced),
        places={**cell.places, **dict.fromkeys(replaced, "--with")},
        replaced={replacement.axis: replacement.shown for replacement in replacements},
    )


def describe_replacement(replacement: Replacement, original: Cell) -> str:
    before = original.axes.get(replacement.axis)
    in_matrix = f'has {replacement.axis} = "{before}"' if before else f"does not set {replacement.axis}"
    return f"overridden by --with {replacement}; the matrix {in_matrix}"

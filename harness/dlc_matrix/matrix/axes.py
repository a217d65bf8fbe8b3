"""Declares the axes and parses their values.

A cell's axes are one flat mapping. A package's axis has the package's name, and a variable's axis is "env.NAME".
"""

import contextlib
import re
from collections.abc import Iterable

from packaging.utils import InvalidName, canonicalize_name

from dlc_matrix.catalog.frameworks import CPU, FRAMEWORKS, GLIBC
from dlc_matrix.catalog.specs import find_released_images, load_spec
from dlc_matrix.catalog.uris import InvalidDlcError
from dlc_matrix.matrix import values
from dlc_matrix.matrix.document import InvalidValueError
from dlc_matrix.matrix.keys import (
    SCALAR_OR_BOOLEAN,
    STRING,
    AxisKey,
    Key,
    enum_schema,
    list_schema,
    mapping_schema,
    schema_reference,
)
from dlc_matrix.matrix.versions import DEFAULT_OPTIONS, PackageOptions, parse_long_form, parse_version_spec

ENV_PREFIX = "env."
# The axes that select a cell's whole image, and so determine other axes.
IMAGE_AXES = ("dlc", "image")
# Plans and reports show a cell's entry of `one-of` as an axis with this name.
ENTRY_AXIS = "one-of"
OLDEST_PYTHON_MINOR = 6


def _parse_package(value: object) -> str:
    return parse_version_spec(values.parse_scalar(value, "a version")).text


def _parse_python(value: object) -> str:
    what = 'a Python version such as "3.12" or "py312"'
    text = values.parse_scalar(value, what).strip().lower()
    match = re.fullmatch(r"(?:py(?:thon)?|cp)?[ -]?3\.?([0-9]{1,2})(\.[0-9]+)?", text)
    if not match:
        raise values.mismatch_error(what, value)
    if int(match[1]) < OLDEST_PYTHON_MINOR:
        guess = "3.10" if match[1] == "1" else f"3.{OLDEST_PYTHON_MINOR}"
        raise InvalidValueError(f'the oldest supported Python is 3.{OLDEST_PYTHON_MINOR}; did you mean "{guess}"?')
    return f"3.{int(match[1])}{match[2] or ''}"


def _parse_cuda(value: object) -> str:
    what = 'a CUDA version such as "12.8" or "cu128", or "cpu"'
    text = values.parse_scalar(value, what).strip().lower()
    if text in (CPU, "none"):
        return CPU
    match = re.fullmatch(r"(?:cu(?:da)?)?[ -]?(9|[12][0-9])\.?([0-9])(\.[0-9]+)?", text)
    if not match:
        raise values.mismatch_error(what, value)
    return f"{match[1]}.{match[2]}{match[3] or ''}"


def _parse_toolkit_cuda(value: object) -> str:
    what = 'a CUDA version such as "12.8" or "12.8.1"'
    with contextlib.suppress(InvalidValueError):
        if (version := _parse_cuda(value)) != CPU:
            return version
    raise values.mismatch_error(what, value)


def _parse_os(value: object) -> str:
    text = re.sub(r"[\s:_-]", "", values.parse_scalar(value, 'a system such as "ubuntu22.04"'))
    return values.choice_parser(*GLIBC)(text)


def _parse_dlc(value: object) -> str:
    text = values.parse_scalar(value, "a DLC's URI, or its repository:tag").strip()
    try:
        load_spec(text)
    except InvalidDlcError as error:
        raise InvalidValueError(str(error)) from None
    return text


def _parse_gpu_model(value: object) -> str:
    return " ".join(values.pattern_parser(r"\w[\w *-]*", 'part of a GPU\'s name, such as "T4"')(value).upper().split())


def _parse_variable(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else values.parse_scalar(value, "text")


def _package_axis(help: str) -> AxisKey:
    return AxisKey(_parse_package, default_help="not requested", help=help)


_RESOLUTIONS = ("highest", "lowest-direct", "locked")

# The axes appear in a cell's id in this order.
AXES: dict[str, AxisKey] = {
    "dlc": AxisKey(
        _parse_dlc,
        default_help="an image built from the other axes",
        help="[A Deep Learning Container](dlc.md) to rebuild from its specification. "
        "Give its URI, its `repository:tag`, or a glob over the released images.",
    ),
    "image": AxisKey(
        values.parse_image,
        default_help="an image built from the other axes",
        help="[An existing image](dlc.md) to test in. Only pytest and the packages that the cell names are added.",
    ),
    **{name: _package_axis(f"The version of `{name}`. A cell can have only one framework.") for name in FRAMEWORKS},
    "cuda": AxisKey(
        _parse_cuda,
        default_help='the CUDA of the framework\'s wheel on PyPI, or `"cpu"` if there is no framework',
        help='The CUDA version that the framework is built for, such as `"12.8"` or `"cu128"`, or `"cpu"`. '
        'A full version such as `"12.8.0"` also selects the patch release of the base image. '
        "A paddlepaddle cell always uses the CPU.",
    ),
    "toolkit-cuda": AxisKey(
        _parse_toolkit_cuda,
        default_help="the same as `cuda`",
        help="[The CUDA version of the base image and of nvcc](#another-cuda-toolkit), "
        "if it should differ from that of the framework's wheel.",
    ),
    "python": AxisKey(
        _parse_python,
        default_help="3.12, or the nearest version that the framework's release has wheels for",
        help='The Python version, 3.6 or later. You can write `"3.10"`, `3.10`, `"py310"` or `"3.10.12"`.',
    ),
    "os": AxisKey(
        _parse_os,
        schema={**STRING, "examples": list(GLIBC)},
        default_help="Ubuntu 22.04, or the newest for which NVIDIA has an image of that CUDA version",
        help='The OS of the base image: `"ubuntu16.04"` to `"ubuntu24.04"`, `"debian12"` or `"amzn2023"`.',
    ),
    "platform": AxisKey(
        values.choice_parser("x86_64", "aarch64", amd64="x86_64", arm64="aarch64"),
        schema=enum_schema("x86_64", "aarch64", "amd64", "arm64"),
        default_help="that of this machine",
        help='The CPU architecture, `"x86_64"` or `"aarch64"` ([Arm](#arm)). '
        "It is part of the cell's id only if you give a list.",
    ),
    "transformers": _package_axis("The version of `transformers`."),
    "deepspeed": _package_axis("The version of `deepspeed`."),
    "gpus": AxisKey(
        values.count_parser("all"),
        default_help='1, or 0 if `cuda` is `"cpu"`',
        help='The number of GPUs that the cell gets, or `"all"`.',
    ),
    "gpu-model": AxisKey(
        _parse_gpu_model,
        default_help="any GPU",
        help='Words that the GPU\'s name must contain, such as `"T4"` or `"A100 80GB"`. '
        '`"A10"` matches an A10G but not an A100.',
    ),
    "resolution": AxisKey(
        values.choice_parser(*_RESOLUTIONS),
        schema=enum_schema(*_RESOLUTIONS),
        default_help='`"highest"`',
        help='Which versions of the dependencies are installed. `"highest"` takes the newest, `"lowest-direct"` takes '
        '[the oldest that the project allows](#the-code-under-test), and `"locked"` takes those in `uv.lock`, '
        "`poetry.lock` or `pylock.toml`.",
    ),
}
# Tables in which every key is an axis.
AXIS_GROUPS: dict[str, Key] = {
    "packages": Key(
        schema=mapping_schema(schema_reference("version")),
        manual_table="axes",
        help="More packages to install. Each key is a package's name, and it is an axis whose values are versions.",
    ),
    "env": Key(
        schema=mapping_schema(list_schema(SCALAR_OR_BOOLEAN)),
        manual_table="axes",
        verbatim=True,
        help="Environment variables to set in the cell. Each variable is an axis.",
    ),
}
_RANK = {axis: rank for rank, axis in enumerate(AXES)}


def is_package(axis: str) -> bool:
    if axis in AXES:
        return AXES[axis].parse is _parse_package
    return axis != ENTRY_AXIS and not axis.startswith(ENV_PREFIX)


def parse_axis_value(axis: str, value: object) -> str:
    if axis in AXES:
        return AXES[axis].parse(value)
    return _parse_variable(value) if axis.startswith(ENV_PREFIX) else _parse_package(value)


def parse_axis_item(axis: str, value: object) -> list[tuple[str, PackageOptions]]:
    """Parse one item of an axis's list. A package's table or a glob over DLCs may expand to several values."""
    if is_package(axis) and isinstance(value, dict):
        return parse_long_form(value)
    if axis != "dlc" or not (isinstance(value, str) and re.search(r"[*?\[]", value)):
        return [(parse_axis_value(axis, value), DEFAULT_OPTIONS)]
    try:
        return [(uri, DEFAULT_OPTIONS) for uri in find_released_images(value.strip())]
    except InvalidDlcError as error:
        raise InvalidValueError(str(error)) from None


def get_group_axis(group: str, key: str) -> str:
    """Return the name of the axis for a key of the `packages` or `env` table."""
    if group == "env":
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key):
            raise InvalidValueError("a variable's name may have only letters, digits and underscores")
        return ENV_PREFIX + key
    try:
        name = canonicalize_name(key, validate=True)
    except InvalidName:
        raise InvalidValueError(
            "this is not a package's name; write the name alone, and its version or extras in the value"
        ) from None
    if not is_package(name):
        raise InvalidValueError(f'"{name}" is an axis of its own; move it out of packages')
    return name


def sort_axes(axes: Iterable[str]) -> list[str]:
    """Sort axes as they appear in an id: the built-in ones, then other packages, then variables."""
    return sorted(axes, key=lambda axis: (_RANK.get(axis, len(_RANK)), axis.startswith(ENV_PREFIX), axis))

"""The axes, and how their values are read.

A cell's axes are one flat mapping: a package goes by its own name and a variable by "env.NAME".
"""

import contextlib
import re
from collections.abc import Iterable

from packaging.utils import InvalidName, canonicalize_name

from dlc_matrix.catalog.bases import GLIBC
from dlc_matrix.catalog.frameworks import CPU, FRAMEWORKS
from dlc_matrix.catalog.specs import matching, spec_of
from dlc_matrix.catalog.uris import NotADlc
from dlc_matrix.matrix import values
from dlc_matrix.matrix.document import Invalid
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
from dlc_matrix.matrix.long_form import PLAIN, Options, read_long_form
from dlc_matrix.matrix.versions import wanted

ENV = "env."
# The axes that say where a cell's image comes from, and so decide others.
ORIGINS = ("dlc", "image")
# Plans and reports show a cell's entry of `one-of` as an axis with this name.
ENTRY = "one-of"
OLDEST_PYTHON_MINOR = 6


def _package(value: object) -> str:
    return wanted(values.scalar(value, "a version")).text


def _python(value: object) -> str:
    what = 'a Python version such as "3.12" or "py312"'
    typed = values.scalar(value, what).strip().lower()
    found = re.fullmatch(r"(?:py(?:thon)?|cp)?[ -]?3\.?([0-9]{1,2})(\.[0-9]+)?", typed)
    if not found:
        raise values.expected(what, value)
    if int(found[1]) < OLDEST_PYTHON_MINOR:
        guess = "3.10" if found[1] == "1" else f"3.{OLDEST_PYTHON_MINOR}"
        raise Invalid(f'cells go back to Python 3.{OLDEST_PYTHON_MINOR}; did you mean "{guess}"?')
    return f"3.{int(found[1])}{found[2] or ''}"


def _cuda(value: object) -> str:
    what = 'a CUDA version such as "12.8" or "cu128", or "cpu"'
    typed = values.scalar(value, what).strip().lower()
    if typed in (CPU, "none"):
        return CPU
    found = re.fullmatch(r"(?:cu(?:da)?)?[ -]?(9|[12][0-9])\.?([0-9])(\.[0-9]+)?", typed)
    if not found:
        raise values.expected(what, value)
    return f"{found[1]}.{found[2]}{found[3] or ''}"


def _toolkit_cuda(value: object) -> str:
    what = 'a CUDA version such as "12.8" or "12.8.1"'
    with contextlib.suppress(Invalid):
        if (version := _cuda(value)) != CPU:
            return version
    raise values.expected(what, value)


def _os(value: object) -> str:
    typed = re.sub(r"[\s:_-]", "", values.scalar(value, 'a system such as "ubuntu22.04"'))
    return values.one_of(*GLIBC)(typed)


def _dlc(value: object) -> str:
    typed = values.scalar(value, "a DLC's URI, or its repository:tag").strip()
    try:
        spec_of(typed)
    except NotADlc as error:
        raise Invalid(str(error)) from None
    return typed


def _gpu_model(value: object) -> str:
    return " ".join(values.matching(r"\w[\w *-]*", 'part of a card\'s name, such as "T4"')(value).upper().split())


def _variable(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else values.scalar(value, "text")


def _package_axis(help: str) -> AxisKey:
    return AxisKey(_package, default_help="not requested", help=help)


_RESOLUTIONS = ("highest", "lowest-direct", "locked")

# The axes appear in a cell's id in this order.
AXES: dict[str, AxisKey] = {
    "dlc": AxisKey(
        _dlc,
        default_help="an image built from the other axes",
        help="[A Deep Learning Container](dlc.md) to rebuild from its specification. "
        "Give its URI, its `repository:tag`, or a glob over the released images.",
    ),
    "image": AxisKey(
        values.image_reference,
        default_help="an image built from the other axes",
        help="[An existing image](dlc.md) to test in. Only pytest and the packages that the cell names are added.",
    ),
    **{name: _package_axis(f"The version of `{name}`. A cell can have only one framework.") for name in FRAMEWORKS},
    "cuda": AxisKey(
        _cuda,
        default_help='the CUDA of the framework\'s wheel on PyPI, or `"cpu"` if there is no framework',
        help='The CUDA version that the framework is built for, such as `"12.8"` or `"cu128"`, or `"cpu"`. '
        'A full version such as `"12.8.0"` also selects the patch release of the base image. '
        "A paddlepaddle cell always uses the CPU.",
    ),
    "toolkit-cuda": AxisKey(
        _toolkit_cuda,
        default_help="the same as `cuda`",
        help="[The CUDA version of the base image and of nvcc](#another-cuda-toolkit), "
        "if it should differ from that of the framework's wheel.",
    ),
    "python": AxisKey(
        _python,
        default_help="3.12, or the nearest version that the framework's release has wheels for",
        help='The Python version, 3.6 or later. You can write `"3.10"`, `3.10`, `"py310"` or `"3.10.12"`.',
    ),
    "os": AxisKey(
        _os,
        schema={**STRING, "examples": list(GLIBC)},
        default_help="Ubuntu 22.04, or the newest for which NVIDIA has an image of that CUDA version",
        help='The OS of the base image: `"ubuntu16.04"` to `"ubuntu24.04"`, `"debian12"` or `"amzn2023"`.',
    ),
    "platform": AxisKey(
        values.one_of("x86_64", "aarch64", amd64="x86_64", arm64="aarch64"),
        schema=enum_schema("x86_64", "aarch64", "amd64", "arm64"),
        default_help="that of this machine",
        help='The CPU architecture, `"x86_64"` or `"aarch64"` ([Arm](#arm)). '
        "It is part of the cell's id only if you give a list.",
    ),
    "transformers": _package_axis("The version of `transformers`."),
    "deepspeed": _package_axis("The version of `deepspeed`."),
    "gpus": AxisKey(
        values.count_or("all"),
        default_help='1, or 0 if `cuda` is `"cpu"`',
        help='The number of GPUs that the cell gets, or `"all"`.',
    ),
    "gpu-model": AxisKey(
        _gpu_model,
        default_help="any GPU",
        help='Words that the GPU\'s name must contain, such as `"T4"` or `"A100 80GB"`. '
        '`"A10"` matches an A10G but not an A100.',
    ),
    "resolution": AxisKey(
        values.one_of(*_RESOLUTIONS),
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
        return AXES[axis].parse is _package
    return axis != ENTRY and not axis.startswith(ENV)


def read_axis(axis: str, value: object) -> str:
    if axis in AXES:
        return AXES[axis].parse(value)
    return _variable(value) if axis.startswith(ENV) else _package(value)


def read_values(axis: str, value: object) -> list[tuple[str, Options]]:
    """One item of an axis's list. A package's table, or a glob over the released DLCs, may stand for several."""
    if is_package(axis) and isinstance(value, dict):
        return read_long_form(value)
    if axis != "dlc" or not (isinstance(value, str) and re.search(r"[*?\[]", value)):
        return [(read_axis(axis, value), PLAIN)]
    try:
        return [(uri, PLAIN) for uri in matching(value.strip())]
    except NotADlc as error:
        raise Invalid(str(error)) from None


def axis_of(group: str, key: str) -> str:
    """The axis that a key of `packages` or `env` stands for."""
    if group == "env":
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key):
            raise Invalid("a variable's name has only letters, digits and underscores")
        return ENV + key
    try:
        name = canonicalize_name(key, validate=True)
    except InvalidName:
        raise Invalid(
            "this is not a package's name; write the name alone, and its version or extras in the value"
        ) from None
    if not is_package(name):
        raise Invalid(f'"{name}" is an axis of its own; move it out of packages')
    return name


def in_order(axes: Iterable[str]) -> list[str]:
    return sorted(axes, key=lambda axis: (_RANK.get(axis, len(_RANK)), axis.startswith(ENV), axis))

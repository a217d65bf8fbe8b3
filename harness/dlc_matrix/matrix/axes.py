"""The axes, and how their values are read.

A cell's axes are one flat mapping: a package goes by its own name and a variable by "env.NAME".
"""

import contextlib
import re
from collections.abc import Callable, Iterable

from packaging.utils import InvalidName, canonicalize_name

from dlc_matrix.catalog.bases import GLIBC
from dlc_matrix.catalog.frameworks import CPU, FRAMEWORKS
from dlc_matrix.catalog.specs import matching, spec_of
from dlc_matrix.catalog.uris import NotADlc
from dlc_matrix.matrix import values
from dlc_matrix.matrix.document import Invalid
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


# In the order in which they stand in an id.
AXES: dict[str, Callable[[object], str]] = {
    "dlc": _dlc,
    "image": values.image_reference,
    **dict.fromkeys(FRAMEWORKS, _package),
    "cuda": _cuda,
    "toolkit-cuda": _toolkit_cuda,
    "python": _python,
    "os": _os,
    "platform": values.one_of("x86_64", "aarch64", amd64="x86_64", arm64="aarch64"),
    "transformers": _package,
    "deepspeed": _package,
    "gpus": values.count_or("all"),
    "gpu-model": _gpu_model,
    "resolution": values.one_of("highest", "lowest-direct", "locked"),
}
_RANK = {axis: rank for rank, axis in enumerate(AXES)}


def is_package(axis: str) -> bool:
    return axis != ENTRY and not axis.startswith(ENV) and AXES.get(axis, _package) is _package


def read_axis(axis: str, value: object) -> str:
    return _variable(value) if axis.startswith(ENV) else AXES.get(axis, _package)(value)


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

"""Infers which package a class or function belongs to, since Python's messages give only its name."""

import re
from collections.abc import Sequence

from dlc_matrix.analysis.structure.frames import Frame, find_using_frame
from dlc_matrix.catalog.owners import (
    PYTHON,
    expand_alias,
    find_module_of,
    find_package,
    is_known_module,
    is_standard_module,
)

_CALL = re.compile(r"(?<![\w.)\]])([A-Za-z_][\w.]*)\(")
_WORD = re.compile(r"(?<![\w./-])[A-Za-z][\w-]*")
_CLASS = re.compile(r"\b[A-Z][a-z]*[A-Z0-9]\w*[a-z]\b")
_PROSE_NAMES = {"pytorch": "torch", "flashattention": "flash_attn", "flashattention2": "flash_attn"}
# These packages are named with ordinary words, which a message may use in their ordinary sense.
_ORDINARY_WORDS = (
    "attr attrs click datasets evaluate fire flaky git image mock packaging py ray regex requests responses rich six "
    "toml yaml jwt crypto"
)


def find_module_owner(module: str) -> str:
    return PYTHON if is_standard_module(module) else find_package(module)


def is_own_module(module: str, frames: Sequence[Frame]) -> bool:
    """Return whether the traceback has a frame of the user's in the top-level package of this module."""
    top = module.partition(".")[0]
    if top == "__main__":
        return True
    own = (f"/{frame.path}" for frame in frames if frame.is_own)
    return not is_known_module(top) and any(f"/{top}/" in path or path.endswith(f"/{top}.py") for path in own)


def name_callable(printed: str, frames: Sequence[Frame]) -> str:
    """Return what the caller wrote, given the function in a TypeError: `Trainer` for `Trainer.__init__`."""
    name = re.sub(r"\.__(?:init|new)__$", "", printed.rpartition("<locals>.")[2])
    if name not in ("__init__", "__new__"):
        return name
    # Before Python 3.10 the message leaves out the class.
    frame = find_using_frame(frames)
    called = [call.rpartition(".")[2] for call in _CALL.findall(frame.source if frame else "")]
    return next((call for call in called if call[:1].isupper()), name)


def locate(name: str, frames: Sequence[Frame]) -> tuple[str | None, str]:
    """Return the package of a class, function or method, if anything shows it, and the fullest known path."""
    head = name.partition(".")[0]
    using = find_using_frame(frames)
    for call in _CALL.findall(using.source if using else ""):
        first, *rest = call.split(".")
        module = expand_alias(first)
        if head in rest and (is_known_module(module) or _is_in_traceback(module, frames)):
            return find_package(module), ".".join([module, *rest[: rest.index(head)], name])
    shown = _find_defining_frame(head, frames)
    if shown and shown.is_own:
        return None, name
    if module_name := find_module_of(head, {frame.package for frame in frames if frame.package}):
        return find_package(module_name), f"{module_name}.{name}"
    return (shown.package if shown else None), name


def _is_in_traceback(module: str, frames: Sequence[Frame]) -> bool:
    return any(frame.package == find_package(module) for frame in frames)


def _find_defining_frame(name: str, frames: Sequence[Frame]) -> Frame | None:
    """Return a frame that is probably in the package that defines `name`."""
    # A package's decorators and `__getattr__` methods mostly serve its own functions and classes.
    for frame in reversed(frames):
        if not frame.only_forwards:
            break
        if not frame.is_plumbing and not frame.is_dispatcher:
            return frame
    file_name = f"/{name.lower()}.py"
    named_after = (frame for frame in frames if f"/{frame.path}".replace("_", "").endswith(file_name))
    return next(named_after, None) if name[:1].isupper() else None


def find_called_package(frame: Frame) -> str | None:
    """Return the well-known package whose function the frame's line calls, as in `torch.cat(...)`."""
    modules = (expand_alias(call.partition(".")[0]) for call in _CALL.findall(frame.source) if "." in call)
    known = (module for module in modules if is_known_module(module) and module not in _ORDINARY_WORDS.split())
    return None if frame.source.startswith("raise") else next(map(find_package, known), None)


def find_mentioned_packages(text: str) -> list[str]:
    """Return the well-known packages that a message names, by their own names or those of their classes."""
    modules = (word.lower().replace("-", "_") for word in _WORD.findall(text))
    named = (_PROSE_NAMES.get(module, module) for module in modules if module not in _ORDINARY_WORDS.split())
    known = [module for module in named if is_known_module(module)]
    of_classes = filter(None, (find_module_of(name, ()) for name in _CLASS.findall(text)))
    return list(dict.fromkeys(map(find_package, [*known, *of_classes])))

"""Which system packages provide the programs, headers and libraries that a failed build could not find."""

import re
import tomllib
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

_NAME = r"(?P<name>[\w+./-]+)"
_QUOTED = rf"['\"`]?{_NAME}['\"`]?"
# How compilers, linkers, shells, Python, CMake and setup scripts say that something is missing.
_MISSING = (
    rf"fatal error: {_NAME}: No such file",
    rf"fatal error: '{_NAME}' file not found",
    rf"cannot find (?=-l){_NAME}",
    rf"error: {_NAME}: cannot open shared object file",
    rf"[ /]{_NAME}: (?:command )?not found",
    rf"(?:No such file or directory:|(?:cannot|unable to) execute|linker) ['`](?:\S*/)?{_NAME}['`]",
    rf"command '(?:\S*/)?{_NAME}' failed: No such file",
    rf"{_QUOTED} (?:executable |command )?(?:is |was )?not (?:found|installed)",
    rf"{_NAME} (?:must be installed|is required (?:to|for) build)",
    rf"(?:Could NOT|can't|cannot|unable to) (?:find|run) (?:an? |the )?{_QUOTED}",
    rf"{_NAME}, the Rust package manager, is not installed",
    rf"Cannot compile {_NAME} programs",
)
# The same for a module that is looked up with pkg-config, which the build then needs too.
_MISSING_MODULE = (
    rf"Command 'pkg-config (?:--\S+ )+{_NAME}.*returned non-zero",
    rf"No package '{_NAME}' found",
    rf"Package {_QUOTED}(?:, required by \S+,| was)? not found",
    rf"ERROR: Dependency (?:lookup for )?{_QUOTED}",
    rf"The system library `{_NAME}` required by crate",
)


def likely_packages(output: str) -> list[str]:
    """The packages that provide what the output says is missing, as far as the table knows them."""
    modules = _names(_MISSING_MODULE, output)
    names = _names(_MISSING, output) | modules
    if modules:
        names.add("pkg-config")
    return sorted(
        package
        for package, patterns in _table().items()
        if any(fnmatchcase(name, pattern) for name in names for pattern in patterns)
    )


def _names(patterns: tuple[str, ...], output: str) -> set[str]:
    return {found["name"].lower().rstrip(".") for pattern in patterns for found in re.finditer(pattern, output, re.I)}


@cache
def _table() -> dict[str, list[str]]:
    return tomllib.loads(Path(__file__).with_name("data").joinpath("system_packages.toml").read_text(encoding="utf-8"))

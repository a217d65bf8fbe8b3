"""Summarises a failed build in one line: the package, its own error, and the likely fix."""

import json
import re
import textwrap
import tomllib
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from dlc_matrix.util.text import join_names, strip_colours
from dlc_matrix.util.tracebacks import find_last_exception

# Reports cut the summary at 300 characters, and the fix that follows the error must still fit.
_MAX_ERROR_LENGTH = 170
# Longer lines are compiler commands. Cutting them also limits the time that the patterns take.
_MAX_LINE_LENGTH = 500
_FAILED_BUILD = re.compile(r"Failed to (?:download and )?build |Failed building |subprocess-exited-with-error")
_EDITABLE = re.compile(r"build(?:ing)?[ _]editable", re.I)
# These are tried in order. If one package is needed to build another, the last match names the one that failed.
_PACKAGE_PATTERNS = (
    r"Failed to (?:download and )?build `(?P<name>[\w.-]+)(?:==(?P<version>[^`]+)`| @ )",
    r"(?:Failed building (?:wheel|editable) for |Failed to build ')(?P<name>[\w.-]+)(?:'|$)",
)
# What the installer prints around the output of the build backend.
_INSTALLER_LINE = re.compile(
    r"(?:error: |ERROR: |cause: )(?:Failed (?:to (?:download and )?build|building) |The build backend returned"
    r"|Call to `|subprocess-exited|metadata-generation-failed|failed-wheel-build|Could not build wheels)"
    r"|\[(?:stdout|stderr|end of output|notice)\]|note: |hint: |[\u00d7\u2502\u2570]|\W*$"
)
_OUTPUT_BEGINS = re.compile(r"\[(?:stdout|stderr|\d+ lines of output)\]$")
_COMPILER_ERROR = re.compile(
    r"\S+:\d+(?::\d+)?: (?:fatal error|error|ERROR): |\S+: fatal error: |\S*\bld\S*: cannot find |error\[E\d+\]: "
)
_MISSING_PROGRAM = re.compile(r".*: (?:command )?not found$")
_ERROR = re.compile(r"(?:\w+ )?(?:error|fatal)\b|E: |\S+: error: |\w+(?:Error|Exception): ", re.I)
# These say only that a child process failed. Its own error comes before them.
_CHILD_FAILED = re.compile(
    r"returned non-zero exit status|failed with (?:exit )?(?:code|status)|could not compile|aborting due to"
    r"|ld returned \d+|Error \d+$|error: [Cc]ommand '\["
)
_PROGRAMMING_ERROR = re.compile(r"(?:Type|Attribute|Name|Syntax|Import|ModuleNotFound)Error\b")
# These modules were removed from Python or setuptools, and installing a package of that name does not help.
_REMOVED_MODULES = ("distutils", "imp", "pkg_resources")
_NAME = r"(?P<name>[\w+./-]+)"
_QUOTED = rf"['\"`]?{_NAME}['\"`]?"
# How compilers, linkers, shells, Python, CMake and setup scripts say that something is missing.
_MISSING_FILE = (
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


def summarize_build_failure(output: str, *, on_host: bool, package: str | None = None) -> str | None:
    """Summarise the failed build in uv's or pip's output, or return None if there is none.

    `on_host` means that the build ran on this machine, where the `apt` setting has no effect. `package` is the name to
    use if the output has only a path.
    """
    text = strip_colours(output)
    if not _FAILED_BUILD.search(text):
        return None
    name = _find_failed_package(text) or package or "a package"
    return f"{name} did not build: {describe_failure(text, on_host=on_host, isolated=True)}"


def _find_failed_package(output: str) -> str | None:
    """Return the name of the package that failed to build, with its version if the output has it."""
    for pattern in _PACKAGE_PATTERNS:
        if matches := list(re.finditer(pattern, output, re.M)):
            return " ".join(filter(None, matches[-1].groups()))
    return None


def describe_failure(output: str, *, on_host: bool, isolated: bool = False) -> str:
    """Return the error in the output of any command and, after a semicolon, the likely fix.

    `isolated` means that the command may have been a build in an isolated environment.
    """
    # Drop uv's closing hints, which refer to uv's own settings.
    text = strip_colours(output).partition("\nhint: ")[0]
    lines = [line[:_MAX_LINE_LENGTH] for line in text.splitlines()]
    error = _find_root_error(lines)
    # Setup scripts also report missing optional dependencies, so ignore the other lines if the error is precise.
    exact = _COMPILER_ERROR.match(error) or _PROGRAMMING_ERROR.match(error)
    fix = _suggest_system_fix(error, error if exact else "\n".join(lines), on_host)
    if isolated:
        fix = _suggest_packaging_fix(error, is_project=bool(_EDITABLE.search(text))) or fix
    shown = textwrap.shorten(error, _MAX_ERROR_LENGTH, placeholder=" ...")
    return f"{shown.rstrip('.')}; {fix}" if fix else shown


def _find_root_error(output: list[str]) -> str:
    """Return the line that best explains the failure, skipping those that only report a failed child process."""
    lines = [line.strip() for line in output if not _INSTALLER_LINE.match(line.strip())]
    raised = find_last_exception("\n".join(output))
    if raised and not _CHILD_FAILED.search(raised.exception) and "Error compiling objects" not in raised.exception:
        return raised.exception
    if compiler := next(filter(_COMPILER_ERROR.match, lines), None):
        # A long path would crowd out the message.
        return re.sub(r"^\S*/(?=\S+:)", "", compiler)
    cmake = next((number for number, line in enumerate(lines) if line.startswith("CMake Error")), None)
    if cmake is not None:
        return " ".join([re.sub(r" at \S+ \(\w+\):$", ":", lines[cmake]), *lines[cmake + 1 : cmake + 2]])
    errors = list(filter(_ERROR.match, lines))
    direct_errors = [line for line in errors if not _CHILD_FAILED.search(line)]
    candidates = (
        direct_errors or list(filter(_MISSING_PROGRAM.match, lines)) or ([raised.exception] if raised else errors)
    )
    if candidates:
        return candidates[-1]
    # A script that exits with an explanation usually states the problem first and ends with a link.
    if lines and re.search(r"https?://\S+$", lines[-1]):
        start = max((number for number, line in enumerate(output) if _OUTPUT_BEGINS.search(line)), default=None)
        if start is not None:
            return "\n".join(line.strip() for line in output[start + 1 :]).strip().partition("\n\n")[0]
    return lines[-1] if lines else "it printed nothing"


def _suggest_packaging_fix(error: str, *, is_project: bool) -> str | None:
    module = re.match(r"ModuleNotFoundError: No module named '(\w+)'", error)
    if module and module[1] not in _REMOVED_MODULES:
        if is_project:
            return f"its build imports {module[1]}, so list that in build-system.requires"
        return (
            f"its build imports {module[1]}, so add that to the matrix and set build-isolation = false for the package"
        )
    if is_project and "discovered in a flat-layout" in error:
        return "list its packages in pyproject.toml, or set install = [] if it is not a package"
    return None


def _suggest_system_fix(error: str, evidence: str, on_host: bool) -> str | None:
    if re.search(r"CUDA_HOME|\bnvcc\b.*(?:not found|No such file)|No such file.*\bnvcc\b|\bcuda\w*\.h: No such", error):
        return "install the CUDA toolkit on this machine" if on_host else 'try toolkit = "devel"'
    if packages := suggest_system_packages(evidence):
        setting = f"apt = {json.dumps(packages)}"
        if on_host:
            return f"install {join_names(packages)} on this machine (for Docker, {setting})"
        return f"try {setting}"
    if header := re.search(r"fatal error: (\S+\.h\w*): No such file", error):
        where = "install it on this machine" if on_host else "add it to apt"
        return f"if a system package provides {header[1]}, {where}"
    return None


def suggest_system_packages(output: str) -> list[str]:
    """Return the known system packages that provide what the output reports as missing."""
    modules = _find_names(_MISSING_MODULE, output)
    names = _find_names(_MISSING_FILE, output) | modules
    if modules:
        names.add("pkg-config")
    return sorted(
        package
        for package, patterns in _load_system_packages().items()
        if any(fnmatchcase(name, pattern) for name in names for pattern in patterns)
    )


def _find_names(patterns: tuple[str, ...], output: str) -> set[str]:
    return {found["name"].lower().rstrip(".") for pattern in patterns for found in re.finditer(pattern, output, re.I)}


@cache
def _load_system_packages() -> dict[str, list[str]]:
    return tomllib.loads(Path(__file__).with_name("data").joinpath("system_packages.toml").read_text(encoding="utf-8"))

"""Diagnoses the errors of the dynamic loader, the linker and the compiler."""

import json
import re
from pathlib import PurePosixPath

from dlc_matrix.analysis.structure.answers import abbreviate, list_packages, rate
from dlc_matrix.analysis.structure.frames import Frame
from dlc_matrix.catalog.owners import find_library_owner, find_symbol_owner, find_system_package
from dlc_matrix.host.build_errors import suggest_system_packages
from dlc_matrix.results.model import Confidence, Diagnosis, MissingName, NameKind

_FILE = r"(?<![^\s'\"(:])(?P<file>[^\s'\"():]+)"
_LIBRARY = r"(?<![\w.+-])(?P<name>[\w+-][\w.+-]{0,200})"
_MISSING_SYMBOL = (
    rf"(?:{_FILE}: )?undefined symbol: (?P<name>\w+)",
    rf"{_FILE}: symbol (?P<name>\w+),? version \S+ not defined in file",
    r"Symbol not found: \(?_(?P<name>\w+)(?:.{0,30}Referenced from: (?:<\S+> )?'?(?P<file>[^\s']+))?",
    r"symbol not found in flat namespace \W*_(?P<name>\w+)(?P<file>)",
)
_MISSING_VERSION = re.compile(
    rf"{_LIBRARY}: version [`'](?P<version>[\w.]+)' not found(?: \(required by (?P<file>[^()]+)\))?"
)
_MISSING_LIBRARY = (
    rf"{_LIBRARY}: cannot open shared object file",
    r"Library not loaded: '?(?:\S*/)?(?P<name>[\w.+-]+)",
    r"Error loading shared library (?P<name>[\w.+-]+)",
    r"(?P<name>lib[\w.+-]+\.so)\S{0,12} not found in the system path",
)
_WINDOWS_LOAD = re.compile(r'DLL load failed(?: while importing (?P<module>\w+))?|Error loading "(?P<file>[^"]+\.dll)"')
_MISSING_HEADER = re.compile(
    r"(?:fatal error|Cannot open include file): '?(?P<name>[\w./+-]+\.\w+)'?(?:: No such file| file not found)"
)
_UNLINKED_LIBRARY = re.compile(r"(?:cannot find|library not found for|unable to find library) -l(?P<name>[\w.+-]+)")
_UNLINKED_SYMBOL = re.compile(r"undefined reference to [`'\u2018](?P<name>[\w:]+)")
_COMPILER_ERROR = re.compile(
    r"(?<![^\s:(])(?P<file>[^\s:(]+)(?::\d+(?::\d+)?|\(\d+\)): (?:fatal )?error(?: C\d+)?: (?P<message>.+)"
)
_UNDECLARED = re.compile(
    r"(?:identifier|(?:no|has no) member(?: named)?) \W(?P<quoted>[\w:]+)"
    r"|(?<![\w:])(?P<name>[\w:]+)\W (?:was not declared|undeclared|is not a member of \W(?P<scope>[\w:]+))"
)
_MANGLED_START = re.compile(r"_Z(?:T[VIS]|GV)?N?K?(?P<std>St)?")
_LENGTH = re.compile(r"\d{1,3}")


def demangle(symbol: str) -> str:
    """Return the qualified name in a C++ symbol, without its arguments. Any other symbol is returned unchanged."""
    if not (start := _MANGLED_START.match(symbol)):
        return symbol
    parts, position = (["std"] if start["std"] else []), start.end()
    while length := _LENGTH.match(symbol, position):
        position = length.end() + int(length[0])
        parts.append(symbol[length.end() : position])
        if "N" not in start[0]:
            break
    return "::".join(parts) or symbol


def diagnose_loader_error(message: str, importer: str | None = None) -> Diagnosis | None:
    """Diagnose a library that could not be loaded. `importer` is the package that tried, if a traceback shows it."""
    if match := _search(_MISSING_SYMBOL, message):
        return _describe_symbol(match["name"], match["file"] or "", importer)
    if match := _MISSING_VERSION.search(message):
        return _describe_version(match, importer)
    if match := _search(_MISSING_LIBRARY, message):
        return _describe_library(match["name"], importer)
    if match := _WINDOWS_LOAD.search(message):
        file = (match["file"] or "").replace("\\", "/")
        package = Frame(file).package or importer
        name = match["module"] or PurePosixPath(file).name or "a compiled module"
        cause = f"Windows could not load {name}{f' of {package}' if package else ''}, or a DLL that it needs."
        fix = "Install the build of the package for this Python, torch and CUDA, and the Visual C++ runtime."
        return Diagnosis("missing-library", "image", cause, fix, packages=list_packages(package))
    return None


def _search(patterns: tuple[str, ...], text: str) -> re.Match[str] | None:
    return next(filter(None, (re.search(pattern, text) for pattern in patterns)), None)


def _describe_symbol(symbol: str, file: str, importer: str | None) -> Diagnosis:
    name, file_name = demangle(symbol), PurePosixPath(file).name
    owner = find_symbol_owner(name)
    needer = Frame(file).package or find_library_owner(file_name) or importer
    subject = needer or file_name or "A compiled module"
    if owner and owner != needer:
        cause = f"{subject} needs the symbol {name}, so it was built for another {owner} than the one that was loaded."
        fix = f"Install the build of {subject} that was made for this {owner}, or build it from source in `setup`."
        if owner not in ("torch", "tensorflow", "python"):
            fix = f"Use the {owner} that {subject} was built for, and keep other copies off LD_LIBRARY_PATH."
    else:
        cause = f"{subject} needs the symbol {name}, which none of the loaded libraries defines."
        fix = (
            f"Reinstall {subject} with the libraries that it was built for, and keep other copies off LD_LIBRARY_PATH."
        )
    return Diagnosis(
        "torch-extension-abi" if owner == "torch" else "missing-symbol",
        "versions",
        cause,
        fix,
        confidence=Confidence.CERTAIN,
        missing=MissingName(NameKind.SYMBOL, symbol, owner),
        packages=list_packages(needer, owner, importer),
    )


def _describe_version(match: re.Match[str], importer: str | None) -> Diagnosis:
    file, version = match["file"] or "", match["version"]
    needer = Frame(file).package or importer
    owner = find_symbol_owner(version) or find_library_owner(match["name"])
    subject = needer or PurePosixPath(file).name or "A compiled module"
    return Diagnosis(
        "old-system-library",
        "image",
        f"{subject} needs {version}, and the {match['name']} that was loaded does not have that version.",
        f"Use a newer `os` or `base`, or a build of {subject} for an older system.",
        confidence=Confidence.CERTAIN,
        missing=MissingName(NameKind.SYMBOL, version, owner),
        packages=list_packages(needer, owner),
    )


def _describe_library(library: str, importer: str | None) -> Diagnosis:
    owner = find_library_owner(library)
    subject = importer or "The program"
    blame, fix = "image", f"Add the system package that has {library} to `apt`, or its folder to LD_LIBRARY_PATH."
    if system_package := find_system_package(library):
        fix = f'Add "{system_package}" to `apt`.'
    elif owner == "nvidia-driver":
        blame, fix = "host", "The NVIDIA driver provides it, so give the cell `gpus`, or install a build for the CPU."
    elif owner in ("cuda", "cudnn", "nccl", "torch"):
        blame, fix = "versions", f"Install the build of {importer or 'the package'} for the cell's `torch` and `cuda`."
    return Diagnosis(
        "missing-library",
        blame,
        f"{subject} needs the library {library}{f' from {owner}' if owner else ''}, which the loader cannot find.",
        fix,
        confidence=Confidence.CERTAIN,
        missing=MissingName(NameKind.LIBRARY, library, owner),
        packages=list_packages(importer, owner),
    )


def diagnose_compiler_error(line: str) -> Diagnosis | None:
    """Diagnose one line of a compiler's or linker's output."""
    if match := _MISSING_HEADER.search(line):
        missing = MissingName(NameKind.HEADER, match["name"], find_library_owner(match["name"]))
        return _describe_build_input(f"The compiler cannot find the header {missing.name}", missing, line)
    if match := _UNLINKED_LIBRARY.search(line):
        library = f"lib{match['name']}.so"
        missing = MissingName(NameKind.LIBRARY, library, find_library_owner(library))
        return _describe_build_input(f"The linker cannot find the library {library} (-l{match['name']})", missing, line)
    if match := _UNLINKED_SYMBOL.search(line):
        missing = MissingName(NameKind.SYMBOL, match["name"], find_symbol_owner(match["name"]))
        return _describe_build_input(f"The linker found no definition of {missing.name}", missing, line)
    if not (match := _COMPILER_ERROR.search(line)):
        return None
    undeclared = _UNDECLARED.search(match["message"])
    name = undeclared and "::".join(filter(None, undeclared.group("scope", "name", "quoted")))
    owner = find_symbol_owner(name) if name else Frame(match["file"]).package
    return Diagnosis(
        "compile-error",
        "versions",
        f"{PurePosixPath(match['file']).name} does not compile: {abbreviate(match['message'])}.",
        f"Build it with the compiler and the {owner or 'libraries'} that it was written for, or install a wheel.",
        missing=MissingName(NameKind.SYMBOL, name, owner) if name else None,
        packages=list_packages(owner),
    )


def _describe_build_input(problem: str, missing: MissingName, line: str) -> Diagnosis:
    blame, fix = "image", "Add the system package that provides it to `apt`."
    if missing.package in ("cuda", "cudnn", "nvidia-driver"):
        fix = 'Set `toolkit = "devel"`.'
    elif system_packages := suggest_system_packages(line):
        fix = f"Set `apt = {json.dumps(system_packages)}`."
    elif missing.package:
        blame, fix = "versions", f"Build it with the release of {missing.package} that it was written for."
    return Diagnosis(
        "missing-symbol" if missing.kind is NameKind.SYMBOL else "missing-library",
        blame,
        problem + (f", which belongs to {missing.package}." if missing.package else "."),
        fix,
        confidence=rate(certain=missing.kind is not NameKind.SYMBOL),
        missing=missing,
        packages=list_packages(missing.package),
    )

"""Diagnoses an exception that says that a module, name, keyword or required release is missing."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dlc_matrix.analysis.structure.answers import UNRECOGNISED, list_packages, rate
from dlc_matrix.analysis.structure.frames import Frame, find_using_frame
from dlc_matrix.analysis.structure.ownership import find_module_owner, is_own_module, locate, name_callable
from dlc_matrix.catalog.modules import find_plugins
from dlc_matrix.catalog.owners import PYTHON, expand_alias, find_package, is_known_module
from dlc_matrix.results.model import Confidence, Diagnosis, MissingName, NameKind

# Several packages share each of these, so that one of them can be imported says nothing about another.
_NAMESPACES = ("google", "azure", "nvidia", "ruamel", "sphinxcontrib", "jaraco", "zope", "backports", "opentelemetry")
_BUILTIN_TYPES = "NoneType bool bytes dict float function generator int list method module object set str tuple"
_LAZY_IMPORT = re.compile(r"Failed to import (\w+)[\w.]* because of")
_UNPICKLING = re.compile(r"(?:pickle\w*|dill|joblib)\.loads?\(|find_class\(")
_BISECT = "`dlc-matrix bisect` finds the release that changed it"
_ADD_PACKAGE = 'Add its package to the matrix, as in `packages.NAME = "latest"`.'


@dataclass(frozen=True)
class Site:
    """Where an error arose."""

    exception: str
    frames: Sequence[Frame]
    user: str | None  # The installed package whose code used the missing name.
    unpickling: bool  # Whether a saved object asked for it.


def diagnose_missing_name(exception: str, message: str, frames: Sequence[Frame]) -> Diagnosis | None:
    using = find_using_frame(frames)
    user = using.package if using else None
    # transformers and diffusers repeat the error of a lazy import under this heading.
    if not user and (lazy := _LAZY_IMPORT.findall(message)):
        user = find_package(lazy[-1])
    unpickling = "Can't get attribute" in message or any(_UNPICKLING.search(frame.source) for frame in frames[-2:])
    site = Site(exception, frames, None if unpickling else user, unpickling)
    for pattern, read in _READERS:
        if (match := pattern.search(message)) and (found := read(match, site)):
            return found
    return None


def _describe_change(kind: str, missing: MissingName, site: Site, lack: str, *, certain: bool) -> Diagnosis:
    """Word the diagnosis for a name that its package does not have. `lack` is a clause such as "torch has no x"."""
    owner, user = missing.package, site.user
    lack = lack[0].upper() + lack[1:]
    if site.unpickling:
        cause = f"{lack}, which a pickled file refers to."
        fix = f"Use the release of {owner} that saved the file, or create the file again."
    elif user and user != owner:
        cause = f"{lack}, which {user} uses."
        other = "`python`" if owner == PYTHON else f"release of {owner or 'the package that defines it'}"
        fix = f"Choose another release of {user}, or the {other} that it was written for; {_BISECT}."
    elif user:
        cause = f"{lack}, which its own code uses."
        fix = f"Reinstall {user}, whose files may come from two releases, or try another release of it."
        certain = False
    else:
        cause = f"{lack}, which was moved, removed or not yet added."
        other = "`python`" if owner == PYTHON else f"release of {owner}"
        fix = f"Use what this release has, or choose a {other} that has it; {_BISECT}."
    packages = list_packages(owner, user)
    return Diagnosis(kind, "versions", cause, fix, confidence=rate(certain=certain), missing=missing, packages=packages)


def _describe_own(missing: MissingName, lack: str) -> Diagnosis:
    """Word the diagnosis for a name that nothing ties to an installed package."""
    fix = f"Check the name against its definition. If that is in a library, {_BISECT}."
    return Diagnosis(UNRECOGNISED, "test", f"{lack}.", fix, missing=missing)


def _describe_own_module(module: str, name: str) -> Diagnosis:
    cause = f"{module} has no {name}. It was imported from the project's own files, not from an installed package."
    fix = f"Check the name against its definition. If you meant an installed {module}, rename the file that hides it."
    missing = MissingName(NameKind.NAME, name, None, f"{module}.{name}")
    return Diagnosis(UNRECOGNISED, "test", cause, fix, missing=missing)


def _describe_module(module: str) -> str:
    return f"{module} in this version of Python" if find_module_owner(module) == PYTHON else f"the installed {module}"


def _read_circular_import(match: re.Match[str], site: Site) -> Diagnosis:
    module = match["module"]
    installed = [frame.package for frame in site.frames if frame.package == find_package(module)]
    cause = f"{module} was used before its import had finished, because of a circular or an interrupted import."
    if installed:
        fix = f"Look for an earlier error in the import of {installed[0]}, or reinstall it."
    else:
        fix = "Break the cycle of imports, and check that no file of yours has the name of an installed module."
    packages = list_packages(*installed, site.user)
    return Diagnosis("circular-import", "image" if installed else "test", cause, fix, packages=packages)


def _read_import(match: re.Match[str], site: Site) -> Diagnosis:
    name, module, path = match["name"], match["module"], match["path"]
    if not module:
        # Before Python 3.7 the message leaves out the module.
        using = find_using_frame(site.frames)
        if not (statement := re.match(r"from (\w[\w.]*) import", using.source if using else "")):
            return _describe_own(MissingName(NameKind.NAME, name), f"The name {name} cannot be imported")
        module = statement[1]
    # The path has a space wherever the terminal wrapped it.
    file = Frame(path.replace("\\", "/").replace(" ", "")) if path and path != "unknown location" else None
    if (file.is_own and not is_known_module(module)) if file else is_own_module(module, site.frames):
        return _describe_own_module(module, name)
    owner = (file and file.package) or find_module_owner(module)
    missing = MissingName(NameKind.NAME, name, owner, f"{module}.{name}")
    if path == "unknown location":
        cause = f"{module} has no {name}, because Python found a folder of that name with no __init__.py."
        fix = f"Reinstall {owner}, and check that no folder of yours has the name of its module."
        return Diagnosis(
            "broken-install", "image", cause, fix, missing=missing, packages=list_packages(owner, site.user)
        )
    certain = not file.is_own if file else is_known_module(module)
    return _describe_change(
        "removed-import", missing, site, f"{_describe_module(module)} has no {name}", certain=certain
    )


def _read_module(match: re.Match[str], site: Site) -> Diagnosis:
    module = match["module"].rstrip(".")
    top, dot, _ = module.partition(".")
    owner = find_module_owner(module)
    missing = MissingName(NameKind.MODULE, module, owner, module)
    packages = list_packages(owner, site.user)
    if match["shadowed"]:
        cause = f"The module {module} cannot be imported, because the {top} that Python found is not a package."
        fix = f"Rename your own {top}.py if it hides the package, or choose a release of {owner} that has the module."
        return Diagnosis("missing-module", "test", cause, fix, missing=missing, packages=packages)
    if owner == PYTHON:
        lack = f"this version of Python has no module {module}"
        return _describe_change("removed-import", missing, site, lack, certain=not module.startswith("_"))
    if not dot or top in _NAMESPACES:
        needed = f", and {site.user} imports it" if site.user and site.user != owner else ""
        add = f'Add `packages.{owner} = "latest"` to the matrix.' if is_known_module(module) else _ADD_PACKAGE
        fix = f'{add} If it is your own code or in one of its extras, set `project`, as in `project = ".[test]"`.'
        cause = f"The module {module} is not installed{needed}."
        return Diagnosis(
            "missing-module", "image", cause, fix, (), Confidence.CERTAIN, missing=missing, packages=packages
        )
    # Python names the first part of the path that is missing, so the package before it was imported.
    if site.user or site.unpickling or is_known_module(top):
        lack = f"the installed {owner} has no module {module}"
        return _describe_change("removed-import", missing, site, lack, certain=True)
    cause = f"{top} can be imported, but it has no module {module}."
    restore = "restore the module, or check that `project` builds it if it is compiled or generated"
    if is_own_module(module, site.frames):
        fix = f"{top} is the project's own code, so {restore}."
        return Diagnosis("missing-module", "test", cause, fix, (), Confidence.CERTAIN, missing=missing)
    # The traceback does not show whether the package is the project's or an installed one.
    fix = f"If {top} is your own code, {restore}. Otherwise, choose a release that has it; {_BISECT}."
    return Diagnosis("missing-module", "versions", cause, fix, missing=missing, packages=packages)


def _read_module_attribute(match: re.Match[str], site: Site) -> Diagnosis:
    name, module = match["name"], expand_alias(match["module"])
    if not site.user and is_own_module(module, site.frames):
        return _describe_own_module(module, name)
    owner = find_module_owner(module)
    missing = MissingName(NameKind.NAME, name, owner, f"{module}.{name}")
    certain = is_known_module(module) or owner == PYTHON
    lack = f"{_describe_module(module)} has no {name}"
    return _describe_change("changed-attribute", missing, site, lack, certain=certain)


def _read_operator(match: re.Match[str], site: Site) -> Diagnosis:
    namespace, name = match["namespace"], match["name"]
    missing = MissingName(NameKind.SYMBOL, f"{namespace}::{name}" if namespace else name, "torch")
    if not namespace or namespace in ("aten", "prim", "prims", "c10d", "quantized", "_c10d_functional"):
        lack = f"the installed torch has no operator {missing.name}"
        return _describe_change("changed-attribute", missing, site, lack, certain=bool(namespace))
    owner = find_package(namespace) if is_known_module(namespace) else site.user
    cause = f"The compiled library of {owner or namespace} did not register the operator {missing.name} with torch."
    fix = f"Install the build of {owner or namespace} that was made for this `torch` and `cuda`, from the same index."
    missing = MissingName(NameKind.SYMBOL, missing.name, owner)
    packages = list_packages(owner, "torch")
    return Diagnosis("torch-extension-abi", "versions", cause, fix, missing=missing, packages=packages)


def _read_object_attribute(match: re.Match[str], site: Site) -> Diagnosis | None:
    name, class_ = match["name"], match["class"]
    if class_ in _BUILTIN_TYPES.split():
        return None
    owner, path = (find_module_owner(class_), class_) if "." in class_ else locate(class_, site.frames)
    missing = MissingName(NameKind.NAME, name, owner, f"{path}.{name}")
    if owner and owner != site.user:
        lack = f"{class_} in the installed {owner} has no attribute {name}"
        return _describe_change("changed-attribute", missing, site, lack, certain=False)
    if not site.user:
        return _describe_own(missing, f"{class_} has no attribute {name}")
    cause = f"{site.user} uses the attribute {name} of a {class_}, which does not have it."
    fix = f"Check what your code passes to {site.user}, or try another release of it; {_BISECT}."
    return Diagnosis("changed-attribute", "versions", cause, fix, missing=missing, packages=(site.user,))


def _read_arguments(match: re.Match[str], site: Site) -> Diagnosis | None:
    function = name_callable(match["function"], site.frames)
    owner, path = locate(function, site.frames)
    keyword = match.groupdict().get("name")
    missing = MissingName(NameKind.KEYWORD, keyword, owner, f"{path}({keyword}=)") if keyword else None
    problem = f"takes no argument {keyword}" if keyword else match["problem"].replace("missing", "is missing")
    if not owner and not site.user:
        return _describe_own(missing, f"{function}() {problem}") if missing else None
    where = f" in the installed {owner}" if owner else ""
    if site.user and site.user != owner:
        cause = f"A call from {site.user} failed, because {function}(){where} {problem}."
        fix = f"Choose releases of {site.user} and {owner or 'the package that it calls'} that fit together; {_BISECT}."
    else:
        why = ", which was renamed, removed or not yet added" if keyword else ""
        cause = f"{function}(){where} {problem}{why}."
        fix = f"Pass what this release takes, or choose another release of {owner}; {_BISECT}."
    packages = list_packages(owner, site.user)
    return Diagnosis("changed-argument", "versions", cause, fix, missing=missing, packages=packages)


def _read_requirement(match: re.Match[str], site: Site) -> Diagnosis | None:
    found = match.groupdict("")
    owner = find_package(found["package"].replace("-", "_"))
    specifier = found.get("specifier", "").replace(" ", "").rstrip(".,")
    # Prose such as "requires size > 1" has the same form as a requirement.
    if not (site.exception in _REQUIREMENT_ERRORS or is_known_module(owner.replace("-", "_")) or "pip " in match[0]):
        return None
    user = site.user if site.user != owner else None
    missing = MissingName(NameKind.REQUIREMENT, owner + specifier, owner)
    packages = list_packages(owner, user)
    if specifier:
        cause = f"{user or 'The code'} requires {missing.name}, and the installed packages do not satisfy that."
        fix = (
            f'Add `packages.{owner} = "{specifier}"` to the matrix, or choose another release of {user or "the code"}.'
        )
        return Diagnosis("unmet-requirement", "versions", cause, fix, missing=missing, packages=packages)
    cause = f"{user or 'The code'} needs {owner}, which is missing, too old or cannot be imported."
    fix = f'Add `packages.{owner} = "latest"` to the matrix.'
    return Diagnosis("missing-module", "image", cause, fix, missing=missing, packages=packages)


def _read_fixture(match: re.Match[str], site: Site) -> Diagnosis | None:
    if not (plugin := min(find_plugins("fixture", [match["name"]]), default=None)):
        return None
    cause = f"The fixture {match['name']} comes from {plugin}, which is not installed."
    fix = f'Add `packages.{plugin} = "latest"` to the matrix.'
    missing = MissingName(NameKind.REQUIREMENT, plugin, plugin)
    return Diagnosis("missing-module", "image", cause, fix, missing=missing, packages=(plugin,))


_REQUIREMENT_ERRORS = (
    "ImportError",
    "ModuleNotFoundError",
    "PackageNotFoundError",
    "DistributionNotFound",
    "VersionConflict",
    "ContextualVersionConflict",
)
_MODULE = r"(?P<module>\w[\w.]*)"
_FUNCTION = r"(?<![\w.<>])(?P<function>[\w.<>]+)\(\)"
_PACKAGE = r"(?P<package>[A-Za-z][\w-]*)(?:\[[\w,-]+\])?"
_SPECIFIER = r"(?P<specifier>(?:,? ?(?:[<>]=?|[=!~]=) ?\d[\w.*+]*){1,9})"
_PATTERNS: tuple[tuple[str, Callable[[re.Match[str], Site], Diagnosis | None]], ...] = (
    (rf"partially initialized module '{_MODULE}'", _read_circular_import),
    (rf"cannot import name '?(?P<name>\w+)'?(?: from '{_MODULE}'(?: \((?P<path>.+?)\)(?![\w\\/]))?)?", _read_import),
    (r"No module named '?(?P<module>\w[\w.-]*)'?(?P<shadowed>; '[\w.]+' is not a package)?", _read_module),
    (rf"module '?{_MODULE}'? has no attribute '?(?P<name>\w+)", _read_module_attribute),
    (rf"Can't get attribute '(?P<name>\w+)' on <module '{_MODULE}'", _read_module_attribute),
    (rf"`{_MODULE}\.(?P<name>\w+)` (?:was|has been) removed", _read_module_attribute),
    (r"'_OpNamespace' (?:'(?P<namespace>\w+)' )?object has no attribute '(?P<name>\w+)'", _read_operator),
    (r"(?:No such operator|^operator) (?P<namespace>\w+)::(?P<name>\w+)", _read_operator),
    (r"[\"'](?P<class>[\w.]+)[\"'] (?:object )?has no (?:attribute|field) [\"'](?P<name>\w+)", _read_object_attribute),
    (r"^(?P<class>[A-Z]\w+) has no attribute (?P<name>\w+)", _read_object_attribute),
    (rf"{_FUNCTION} got an unexpected keyword argument '(?P<name>\w+)'", _read_arguments),
    (
        rf"{_FUNCTION} (?P<problem>missing \d+ required [\w -]+: '\w+'|got multiple values for [\w ]+ '\w+'"
        r"|takes [\w ]{1,40} positional arguments? but \d+ \w+ given)",
        _read_arguments,
    ),
    (rf"(?<![\w-]){_PACKAGE}{_SPECIFIER}'? (?:distribution was not found|is required)", _read_requirement),
    (rf"(?:\b[Rr]equires? (?:the )?[`'\"]?|Requirement\.parse\('){_PACKAGE}`?{_SPECIFIER}", _read_requirement),
    (rf"(?:No package metadata was found for |The '(?=[\w-]+' distribution)){_PACKAGE}", _read_requirement),
    (rf"pip3? install (?:-\S+ )*['\"]?(?!git\+|https?:){_PACKAGE}{_SPECIFIER}?", _read_requirement),
    (r"^fixture '(?P<name>\w+)' not found", _read_fixture),
)
_READERS = tuple((re.compile(pattern), read) for pattern, read in _PATTERNS)

"""Diagnoses the report that pip, uv, conda or Poetry prints when it cannot choose what to install."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from packaging.utils import canonicalize_name

from dlc_matrix.analysis.structure.answers import abbreviate, list_packages
from dlc_matrix.results.model import Confidence, Diagnosis, MissingName, NameKind
from dlc_matrix.util.text import join_names

# The first line of a report.
REPORT_START = re.compile(
    r"(?:ERROR: )?(?:Could not find a version that|No matching distribution|Cannot install |The conflict is caused by"
    r"|Ignored the following versions that require|Package '[^']+' requires a different Python"
    r"|\S+ is not a supported wheel|Unable to find installation candidates)"
    r"|\W*(?:error: )?(?:No solution found when|Distribution `[^`]+` can't be installed)"
    r"|Because .*(?:depends on|requires) "
    r"|The current project's .*Python .* is not compatible"
    r"|[\w.]*(?:PackagesNotFoundError|ResolvePackageNotFound|UnsatisfiableError)\b"
    r"|.{0,30}(?:Could not solve for environment specs|Encountered problems while solving)"
)
_NAME = r"(?<![\w./-])(?P<name>[A-Za-z_][\w.-]*)(?:\[[\w, -]*\])?"
_VERSIONS = r"(?:,? ?(?:[<>]=?|[=!~]?=) ?\d[\w.*+!]*)"
# pip and uv write torch>=2, and Poetry writes torch (>=2).
_REQUIREMENT = re.compile(rf"{_NAME}(?:\{{[^{{}}]*\}})?(?:{_VERSIONS}+| \([\d<>=^~!*][^()]*\))")
_NEEDS = re.compile(rf"(?:depends? on|requires?|requested(?: \(constraint\))?) (?:both )?{_NAME}")
_UNAVAILABLE = re.compile(
    r"(?:satisfies the requirement|No matching distribution found for|there (?:is no version|are no versions) of"
    r"|Distribution|nothing provides(?: requested)?) `?(?P<a>[A-Za-z_][^\s`]*(?: [<>=]*\d[^\s`]*)?)"
    r"|(?<!\S)(?P<b>\S{1,200}) (?:ha(?:s|ve) no (?:usable )?wheels|was not found in the|is not a supported wheel)"
    r"|installation candidates for (?P<c>\S+ \([^()]+\))|depends on (?P<f>\S+ \([^()]+\)) which doesn't match any"
    r"|\u2500 (?P<d>[A-Za-z_][^\u2500]{0,80}?)[ ,]+(?:which )?does not exist"
    r"|(?:PackagesNotFoundError|ResolvePackageNotFound)\b.{0,100}? - (?P<e>\S+)"
)
_PYTHON = re.compile(
    r"Package '(?P<a>[^']+)' requires a different Python: \S+ not in '(?P<a_needs>[^']+)'"
    r"|(?<![\w.-])(?P<b>[\w.-]+)(?:[<>=]\S+)? (?:depends on|requires) Python ?(?P<b_needs>[<>=!~]\S+)"
)
# conda's classic solver has a section for each package, and mamba's has a tree whose top level is what was asked for.
_CONDA_CONFLICT = re.compile(r"Package ([\w.-]+) conflicts for|[\u251c\u2514]\u2500 (?!python_abi)([\w.-]+)")
_FILLER = ("and", "but", "of", "on", "only", "that", "the", "to", "your", "project", "a", "one", "requires")
_MAX_PACKAGES = 5


def diagnose_resolver_report(lines: Sequence[str]) -> Diagnosis | None:
    """Diagnose a report, given its first line and those that follow it."""
    text = " ".join(line.strip("\u2502 ") for line in lines)
    found = _read_unavailable(text) or _read_python_requirement(text) or _read_conflict(text, lines)
    if not found:
        return None
    names = [name.replace("-", "").lower() for name in found.packages[:1]]
    telling = [line for line in lines[1:] if any(name in re.sub("[-_.]", "", line.lower()) for name in names)]
    return replace(found, evidence=(lines[0], *telling[:2]))


def _read_unavailable(text: str) -> Diagnosis | None:
    if not (match := _UNAVAILABLE.search(text)):
        return None
    wanted = match[match.lastgroup or 0].removesuffix(" *").rstrip(".,")
    name = re.match(r"[\w.]*(?:-(?!\d)[\w.]+)*", wanted.rpartition("::")[2].rpartition("/")[2])
    package = canonicalize_name(name[0]) if name else None
    cause = f"The index has no {wanted} for this Python and platform."
    if offered := re.search(r"\(from versions: (\d[^\s,)]*)(?:[^()]*, (\d[^\s,)]*))?\)", text):
        cause += f" It offers {' to '.join(filter(None, offered.groups()))}."
    if "require a different python version" in text:
        cause += " Some releases were ignored because they need another Python."
    needer = re.search(r"\(from (?!versions)([A-Za-z][\w.-]*)|needed by ([\w.-]+?)-\d", text)
    return Diagnosis(
        "no-such-wheel",
        "versions",
        cause,
        "Check that the release exists. Then choose a `python` and `cuda` that it was built for, "
        "or name its index in `indexes`.",
        confidence=Confidence.CERTAIN,
        missing=MissingName(NameKind.REQUIREMENT, wanted, package),
        packages=list_packages(package, canonicalize_name(needer[1] or needer[2]) if needer else None),
    )


def _read_python_requirement(text: str) -> Diagnosis | None:
    if not (match := _PYTHON.search(text)):
        return None
    package, needs = canonicalize_name(match["a"] or match["b"]), (match["a_needs"] or match["b_needs"]).rstrip(".,")
    return Diagnosis(
        "pip-conflict",
        "versions",
        f"{package} requires Python {needs}, and it was to be installed for another Python.",
        f"Choose another `python`, or a release of {package} that supports this one.",
        confidence=Confidence.CERTAIN,
        missing=MissingName(NameKind.REQUIREMENT, f"python{needs}", "python"),
        packages=(package, "python"),
    )


def _read_conflict(text: str, lines: Sequence[str]) -> Diagnosis | None:
    text = re.split(r"To fix this you could|\bhint: ", text)[0]
    needed = [match["name"] for match in _NEEDS.finditer(text)]
    conda = [match[1] or match[2] for line in lines if (match := _CONDA_CONFLICT.match(line))]
    # The package that most requirements are about is the one that they disagree on.
    counts = Counter(canonicalize_name(name.rstrip(".")) for name in conda or needed if name not in _FILLER)
    named = [] if conda else [canonicalize_name(match["name"]) for match in _REQUIREMENT.finditer(text)]
    needers = [
        canonicalize_name(name) for name in re.findall(r"(?<!\S)([\w.-]+?)[ -]\d\S* (?:depends on|requires)", text)
    ]
    packages = list_packages(*(name for name, _ in counts.most_common()), *needers, *named)
    if not (packages := tuple(name for name in packages if name not in _FILLER)[:_MAX_PACKAGES]):
        return None
    reasons = [line for line in lines if re.match(r"\S+ \d\S* depends on |The user requested ", line)]
    because = re.search(r"Because (.+?), (?:we can conclude|version solving failed|\S+ (?:\(\S+\) )?requires)", text)
    detail = "; ".join(reasons[:3]).replace("The user", "the user") or (because[1] if because else "")
    return Diagnosis(
        "pip-conflict",
        "versions",
        f"The requirements for {join_names(packages)} conflict{f': {abbreviate(detail, 300)}' if detail else ''}.",
        "Loosen one of the conflicting pins, list the project's own bound in `ignore-bounds`, or `exclude` the cell.",
        confidence=Confidence.CERTAIN,
        packages=packages,
    )

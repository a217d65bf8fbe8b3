"""Chooses the chain of exceptions that explains a log, and diagnoses it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from dlc_matrix.analysis.structure.answers import UNRECOGNISED, abbreviate, list_packages
from dlc_matrix.analysis.structure.frames import find_caller, find_raising_frame, find_using_frame
from dlc_matrix.analysis.structure.missing_names import diagnose_missing_name
from dlc_matrix.analysis.structure.native import diagnose_loader_error
from dlc_matrix.analysis.structure.ownership import find_called_package, find_mentioned_packages
from dlc_matrix.analysis.structure.roots import Chain
from dlc_matrix.analysis.structure.tracebacks import UNKNOWN_TYPE, RaisedException
from dlc_matrix.catalog.owners import PYTHON, find_package, is_known_module
from dlc_matrix.results.model import Confidence, Diagnosis

_MAX_MESSAGE_LENGTH = 2000
# Code that works with the releases it was written for does not raise these by accident.
_ACCIDENTS = ("AttributeError", "ImportError", "KeyError", "NameError", "TypeError", "UnboundLocalError")
_ENVIRONMENT = re.compile(r"Connect|Timeout|HTTPError|URLError|SSL|Proxy|Permission|gaierror|^MemoryError")
_NEWER_PYTHON = re.compile(
    r"TypeError: (?:unsupported operand type\(s\) for \|: '(?:type|_GenericAlias|types\.GenericAlias|\w+Meta)' and"
    r"|'(?:type|ABCMeta)' object is not subscriptable)"
)


def choose_chain(chains: Sequence[Chain]) -> tuple[Chain, Diagnosis] | None:
    """Return the chain that best explains the log, with its diagnosis."""
    diagnosed = [(chain, diagnose_chain(chain)) for chain in chains if not chain.is_harmless]
    if not diagnosed:
        return None
    # pytest's summary repeats each failure without its frames.
    repeats = Counter(chain.last.lines[0][:40] for chain, _ in diagnosed if chain.last.from_pytest)

    def rank(entry: tuple[Chain, Diagnosis]) -> tuple[bool | int, ...]:
        chain, found = entry
        recognised = found.kind != UNRECOGNISED
        return (
            not chain.is_consequence,
            chain.last.from_pytest and not chain.is_failed_check,
            chain.last.from_pytest or recognised or not repeats,
            bool(chain.frames),
            chain.root.type != UNKNOWN_TYPE,
            recognised and (chain.last.from_pytest or not chain.frames),
            repeats[chain.last.lines[0][:40]],
        )

    best_rank = max(map(rank, diagnosed))
    best = [entry for entry in diagnosed if rank(entry) == best_rank]
    # A program ends with its last exception, but among ranks and tests the first failure causes the others.
    in_order = [entry for entry in best if entry[0].last.concurrent or entry[0].last.from_pytest]
    chain, found = in_order[0] if best[-1] in in_order else best[-1]
    rivals = {other.cause for other_chain, other in best if not other_chain.last.from_pytest} - {found.cause}
    if rivals or (repeats and not chain.last.from_pytest):
        found = replace(found, confidence=Confidence.LIKELY)
    return chain, found


def diagnose_chain(chain: Chain) -> Diagnosis:
    raising = find_raising_frame(chain.frames)
    raised_in = raising.package if raising else _find_package_of_type(chain.root)
    called_from = find_caller(chain.frames, raised_in) if raised_in else None
    raised, found = _recognise(chain) or (chain.root, _describe_exception(chain, raised_in, called_from))
    own = next((frame for frame in reversed(chain.frames) if frame.is_own and frame.location), None)
    named = chain.root.type != UNKNOWN_TYPE
    # A message may start with a heading, or with an empty line.
    lines = raised.lines[: 1 + raised.lines[0].endswith(":")]
    if found.missing:
        lines += [line for line in raised.lines if found.missing.name in line][:1]
    source = raising.source if raising and found.kind == UNRECOGNISED and raising.source[:5] != "raise" else ""
    return replace(
        found,
        evidence=tuple(dict.fromkeys(filter(None, [source, chain.root.lines[0], *lines, chain.last.lines[0]]))),
        confidence=found.confidence if named else Confidence.LIKELY,
        exception=chain.root.type if named else None,
        raised_in=raised_in,
        called_from=called_from,
        location=own.location if own else None,
        packages=list_packages(*found.packages, raised_in, called_from, own.checkout if own else None),
    )


def _find_package_of_type(raised: RaisedException) -> str | None:
    return find_package(raised.type) if "." in raised.type and is_known_module(raised.type) else None


def _recognise(chain: Chain) -> tuple[RaisedException, Diagnosis] | None:
    """Return the first exception, from the root outwards, whose message says what is missing."""
    if chain.is_failed_check:
        return None
    for raised in chain.failing:
        frames = chain.frames if raised is chain.root else raised.frames
        message = raised.message[:_MAX_MESSAGE_LENGTH]
        using = find_using_frame(frames)
        found = (
            diagnose_loader_error(message, (using.package or using.checkout) if using else None)
            or diagnose_missing_name(raised.name, message, frames)
            or _diagnose_newer_syntax(raised)
            or _diagnose_missing_program(raised)
        )
        if found:
            return raised, found
    return None


def _diagnose_newer_syntax(raised: RaisedException) -> Diagnosis | None:
    package = raised.frames[-1].package if raised.frames else None
    if not (_NEWER_PYTHON.match(raised.lines[0]) or (package and raised.name == "SyntaxError")):
        return None
    return Diagnosis(
        "wrong-python",
        "versions",
        f"{package or 'The code'} was written for another version of Python: {abbreviate(raised.lines[0])}.",
        f"Choose another `python`, or a release of {package or 'the code'} that supports this one.",
        packages=list_packages(package, PYTHON),
    )


def _diagnose_missing_program(raised: RaisedException) -> Diagnosis | None:
    if raised.name != "FileNotFoundError" or not raised.frames or raised.frames[-1].function != "_execute_child":
        return None
    # On Windows the message leaves out the name.
    named = re.search(r"directory: '([^']+)'", raised.message)
    caller = find_using_frame([frame for frame in raised.frames if not frame.path.endswith("subprocess.py")])
    subject = caller and (caller.package or caller.location)
    program = f"the program {named[1]}" if named else "a program"
    fix = "Add the system package that has it to `apt`, or its folder to PATH."
    return Diagnosis("missing-program", "image", f"{subject or 'The code'} ran {program} that is not installed.", fix)


def _describe_exception(chain: Chain, raised_in: str | None, called_from: str | None) -> Diagnosis:
    root, last = chain.root, chain.last
    if chain.is_consequence:
        cause = f"{root.name} shows only that another process failed. That process's own error is not in this log."
        return Diagnosis(
            UNRECOGNISED, "test", cause, "Look for an earlier error, in the output of each process or rank."
        )
    raising = find_raising_frame(chain.frames)
    place = raised_in or (raising and (raising.checkout or "the project's own code"))
    # Compiled functions have no frames, so an error in one seems to come from its caller.
    called = find_called_package(raising) if raising and raising is chain.frames[-1] else None
    where = (f" in {place}" if place else "") + (f", in a call to {called}" if called and called != place else "")
    event = "Python crashed" if root.name == "Fatal Python error" else f"{root.name} was raised"
    cause = f"{event}{where}" + (f", called from {called_from}" if called_from else "")
    cause += f": {abbreviate(root.headline)}." if root.message else "."
    if last is not root and root.message[:50] not in last.message:
        cause += f" It led to {last.name}: {abbreviate(last.headline)}."
    mentioned = find_mentioned_packages(f"{root.message[:500]} {last.message[:500]}")
    packages = list_packages(raised_in, called, called_from, *mentioned)
    at_import = any(frame.package and frame.function == "<module>" for frame in root.frames[-3:])
    if _ENVIRONMENT.search(root.name):
        blame, fix = "host", "Check the network, the permissions and the limits of the machine."
    elif raised_in and (at_import or (root.name in _ACCIDENTS and called_from)):
        other = called_from or "the packages that it imports"
        blame, fix = "versions", f"Check that the releases of {raised_in} and {other} were made for each other."
    elif raised_in:
        blame, fix = "test", f"Check what is passed to {raised_in}. If other versions pass, run `dlc-matrix bisect`."
    else:
        blame, fix = "test", "Check the code that raised it. If other versions pass, run `dlc-matrix bisect`."
    return Diagnosis(UNRECOGNISED, blame, cause, fix, packages=packages)

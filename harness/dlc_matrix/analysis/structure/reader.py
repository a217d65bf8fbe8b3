"""Reads a whole log, and combines what its tracebacks, installers and compilers say into one diagnosis."""

import re
from dataclasses import dataclass, replace
from functools import partial

from dlc_matrix.analysis.logs import EVIDENCE_LINES, PASSING_SUMMARY, LogChunk, blank_unprintable, shorten_line
from dlc_matrix.analysis.structure.answers import UNRECOGNISED, abbreviate, list_packages
from dlc_matrix.analysis.structure.exceptions import choose_chain
from dlc_matrix.analysis.structure.installers import ToolOutput, ToolReader
from dlc_matrix.analysis.structure.resolvers import diagnose_resolver_report
from dlc_matrix.analysis.structure.roots import Chain, divide_chain
from dlc_matrix.analysis.structure.tracebacks import UNKNOWN_TYPE, TracebackReader
from dlc_matrix.catalog.owners import PYTHON
from dlc_matrix.results.model import Confidence, Diagnosis, NameKind

_COMPILER_FAILED = re.compile(r"Error building extension|CompileError|CompilationError|BackendCompilerFailed")


@dataclass(frozen=True)
class Structure:
    """What the structure of a log shows."""

    diagnosis: Diagnosis | None
    failing_lines: tuple[str, ...]  # the messages of the exceptions that the diagnosis is about
    handled_lines: frozenset[str]  # the messages of exceptions that the program recovered from


class StructureReader:
    def __init__(self) -> None:
        self._tracebacks = TracebackReader()
        self._tools = ToolReader(self._forget_exceptions)
        self._forgotten: frozenset[str] = frozenset()

    def feed(self, chunk: LogChunk) -> None:
        passes = set(chunk.find_line_numbers(PASSING_SUMMARY))
        for number in chunk.new_line_numbers:
            line, is_output = chunk.raw[number], partial(chunk.is_output, number)
            self._tracebacks.feed(line, is_output)
            self._tools.feed(line, is_output)
            if number in passes:
                self._forget_exceptions()
                self._tools = ToolReader(self._forget_exceptions)

    def _forget_exceptions(self) -> None:
        """The step that printed these has succeeded. The failures of an earlier run of pytest still count."""
        exceptions = self._tracebacks.exceptions
        if chains := [divide_chain(raised) for raised in exceptions if not raised.from_pytest]:
            self._forgotten = frozenset(raised.lines[0] for one in chains for raised in (*one.handled, *one.failing))
            exceptions[:] = [raised for raised in exceptions if raised.from_pytest]

    def finish(self) -> Structure:
        self._tracebacks.finish()
        chains = list(map(divide_chain, self._tracebacks.exceptions))
        chain, from_exception = choose_chain(chains) or (None, None)
        found = _combine(chain, from_exception, self._tools.finish())
        if found:
            evidence = tuple(map(shorten_line, found.evidence[:EVIDENCE_LINES]))
            found = replace(found, cause=blank_unprintable(found.cause), evidence=evidence)
        handled = self._forgotten | {raised.lines[0] for one in chains for raised in one.handled}
        failing = {raised.lines[0] for one in chains for raised in one.failing}
        lines = [line for raised in chain.failing for line in raised.lines] if chain else []
        return Structure(found, (*lines, *(found.evidence if found else ())), handled - failing)


def _combine(chain: Chain | None, raised: Diagnosis | None, tools: ToolOutput) -> Diagnosis | None:
    if tools.resolver_report and (resolved := diagnose_resolver_report(tools.resolver_report)):
        return resolved
    if chain and raised and not _says_something(chain, raised):
        raised = None
    found = raised
    # An exception that only reports a failed build says less than the compiler's own error.
    about_build = chain and (chain.is_consequence or _COMPILER_FAILED.search(chain.last.lines[0]))
    if not raised or about_build or (tools.failure_line and raised.kind == UNRECOGNISED):
        found = _add_origin(tools.compiler_error or tools.loader_error, raised) or raised
    if tools.failure_line and not (chain and chain.last.from_pytest):
        return _describe_failed_build(None if found is raised and about_build else found, tools)
    return found


def _says_something(chain: Chain, found: Diagnosis) -> bool:
    """A failed assertion, or an error with no frames that names nothing, is already all that the log says."""
    if chain.root.type == UNKNOWN_TYPE:
        return bool(chain.frames or found.missing)
    died = chain.root.name in ("ChildFailedError", "Fatal Python error")
    return not chain.is_failed_check and bool(chain.frames or found.packages or found.missing or died)


def _add_origin(found: Diagnosis | None, raised: Diagnosis | None) -> Diagnosis | None:
    if not found or not raised:
        return found
    return replace(
        found,
        exception=raised.exception,
        raised_in=raised.raised_in,
        called_from=raised.called_from,
        location=raised.location,
        packages=list_packages(*found.packages, *raised.packages),
    )


def _describe_failed_build(reason: Diagnosis | None, tools: ToolOutput) -> Diagnosis | None:
    package = tools.failed_package
    subject = package or "A package"
    fix = f"Choose a `python` for which {package or 'the package'} has a wheel, or another release of it."
    failure = (tools.failure_line or "",)
    if not reason:
        cause = f"{subject} did not build" + (f": {abbreviate(tools.build_message)}." if tools.build_message else ".")
        return Diagnosis("build-failed", "versions", cause, fix, failure, packages=list_packages(package))
    found = replace(
        reason,
        cause=f"{subject} did not build. {reason.cause}",
        evidence=(*reason.evidence[:2], *failure),
        location=None,
        packages=list_packages(package, *reason.packages),
    )
    missing = reason.missing
    if missing and missing.kind is NameKind.MODULE and "." not in missing.name and missing.package != PYTHON:
        return replace(
            found,
            kind="build-isolation",
            cause=f"{subject} imports {missing.name} while it builds, and its build environment does not have it.",
            fix=f"Add {missing.package} to the matrix, and set `build-isolation = false` for the package. "
            "With pip, install it first and pass --no-build-isolation.",
        )
    if reason.kind == UNRECOGNISED:
        return replace(found, kind="build-failed", blame="versions", fix=fix, confidence=Confidence.LIKELY)
    return found

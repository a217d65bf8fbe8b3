"""Finds the cause of a failure from the structure of its log, and from the diagnosis rules."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from dlc_matrix.analysis.logs import (
    EVIDENCE_LINES,
    FAILING_SUMMARY,
    PASSING_SUMMARY,
    LogChunk,
    read_chunks,
    shorten_line,
)
from dlc_matrix.analysis.rules import PLACEHOLDER, Pattern, Rule, Rules
from dlc_matrix.analysis.structure.answers import UNRECOGNISED
from dlc_matrix.results.model import Confidence, Diagnosis, NameKind
from dlc_matrix.util.text import first_line

if TYPE_CHECKING:
    from dlc_matrix.analysis.structure.reader import Structure

_NEARBY_LINES = 40
# NumPy and pip each print a harmless notice that looks like an error.
_ERROR = Pattern(r"^(?:\S+:\d+: )?[\w.]*Error(?:$|: (?!_ARRAY_API|pip's dependency resolver))")


def diagnose(lines: Iterable[str], rules: Rules) -> Diagnosis | None:
    """Return the diagnosis of a log, or None if it shows no failure that anything can be said about.

    The first rule that matches anywhere in the log decides, so the rules list causes before their consequences. The
    log's structure supplies the names, and is the whole diagnosis if no rule matches.
    """
    from dlc_matrix.analysis.structure.reader import StructureReader  # Slow to import, and a pass does not need it.

    found: dict[int, Diagnosis] = {}
    seen: set[Pattern] = set()
    reader = StructureReader()
    chunk = None
    candidates: list[int] = []
    for chunk in read_chunks(lines):
        reader.feed(chunk)
        candidates = rules.find_candidates(chunk.vocabulary)
        for rank in candidates:
            rule = rules.for_logs[rank]
            if rank not in found and not rule.last and (diagnosis := _apply_rule(rule, chunk)):
                found[rank] = diagnosis
        seen |= {
            marker
            for marker in {PASSING_SUMMARY, FAILING_SUMMARY, _ERROR} - seen
            if any(chunk.find(marker, warnings=False))
        }
    structure = reader.finish()
    for rank in sorted({*found, *candidates}):
        rule = rules.for_logs[rank]
        if (rule.alone and seen) or (rule.warning and PASSING_SUMMARY in seen and FAILING_SUMMARY not in seen):
            continue
        if rule.fallback and is_recognised(structure.diagnosis):
            continue
        diagnosis = _apply_rule(rule, chunk) if rule.last and chunk else found.get(rank)
        if diagnosis and not all(_is_among(line, structure.handled_lines) for line in diagnosis.evidence):
            return _add_structure(rule, diagnosis, structure)
    return structure.diagnosis


def is_recognised(diagnosis: Diagnosis | None) -> bool:
    """Return whether there is a diagnosis that says more than which exception was raised, and where."""
    return diagnosis is not None and diagnosis.kind != UNRECOGNISED


def diagnose_reason(code: str, message: str, rules: Rules) -> Diagnosis | None:
    """Diagnose a cell's `reason` by its message, or else by its code. Generic codes have no diagnosis."""
    if is_recognised(from_message := diagnose([message], rules)):
        return from_message
    if known := rules.for_reasons.get(code):
        return replace(known, evidence=(shorten_line(first_line(message)),) if message.strip() else ())
    return None


def _is_among(evidence: str, lines: Iterable[str]) -> bool:
    """Return whether a line of evidence is one of `lines`. Either may have been shortened or have a prefix."""
    return any(len(line) > 10 and (line[:100] in evidence or evidence.strip(".") in line) for line in lines)


def _add_structure(rule: Rule, matched: Diagnosis, structure: "Structure") -> Diagnosis:
    """Complete a rule's diagnosis with the exception, packages and missing name that the log's structure shows."""
    if not (parsed := structure.diagnosis):
        return matched
    if not any(_is_among(line, structure.failing_lines) for line in matched.evidence):
        # The rule may have matched the cause of the exception, or something unrelated to it.
        confidence = Confidence.LIKELY if is_recognised(parsed) else matched.confidence
        located = replace(matched, confidence=confidence, exception=parsed.exception, location=parsed.location)
        return replace(located, raised_in=parsed.raised_in, called_from=parsed.called_from)
    if rule.builtin and parsed.kind == matched.kind and parsed.missing:
        return parsed
    combined = replace(parsed, kind=matched.kind, blame=matched.blame, fix=matched.fix, evidence=matched.evidence)
    if matched.blame == "host":
        # If an index cannot be reached, for example, no package is really missing from it.
        return replace(combined, cause=matched.cause, confidence=matched.confidence, missing=None)
    about_requirement = parsed.missing and parsed.missing.kind is NameKind.REQUIREMENT
    if not rule.builtin or not is_recognised(parsed) or about_requirement:
        return replace(combined, cause=matched.cause, confidence=matched.confidence)
    if parsed.missing and parsed.missing.package:
        return combined
    return replace(combined, cause=f"{matched.cause} {parsed.cause}", confidence=matched.confidence)


def _apply_rule(rule: Rule, chunk: LogChunk) -> Diagnosis | None:
    lines: dict[int, str] = {}
    captured: dict[str, str] = {}
    for pattern in rule.match:
        for evidence, groups in islice(_find_matches(rule, pattern, chunk), EVIDENCE_LINES):
            lines |= evidence
            captured = groups | captured
    if not lines:
        return None
    distinct = dict.fromkeys(lines[number] for number in sorted(lines))
    return replace(
        rule.template,
        cause=PLACEHOLDER.sub(lambda name: captured[name[1]], rule.template.cause),
        fix=PLACEHOLDER.sub(lambda name: captured[name[1]], rule.template.fix),
        evidence=tuple(distinct)[:EVIDENCE_LINES],
    )


def _find_matches(rule: Rule, pattern: Pattern, chunk: LogChunk) -> Iterator[tuple[dict[int, str], dict[str, str]]]:
    """For each line that satisfies the whole rule, yield the evidence by line number and the captured groups."""
    for number, match in chunk.find(pattern, warnings=rule.warning):
        if any(exception.regex.search(match.string) for exception in rule.unless):
            continue
        if rule.last and number != chunk.last_line_number:
            continue
        evidence: dict[int, str] = {}
        groups = match.groupdict("")
        if rule.after and not (evidence := _find_earlier_line(rule.after, chunk, number)):
            continue
        if rule.raised_in:
            file = chunk.find_raising_file(number)
            if not (path_match := next(filter(None, (path.regex.search(file) for path in rule.raised_in)), None)):
                continue
            groups |= path_match.groupdict("")
        evidence[number] = shorten_line(match.string, match.start())
        yield evidence, {name: shorten_line(text) for name, text in groups.items()}


def _find_earlier_line(patterns: tuple[Pattern, ...], chunk: LogChunk, number: int) -> dict[int, str]:
    for pattern in patterns:
        numbers = chunk.find_line_numbers(pattern)
        nearest = bisect_right(numbers, number) - 1
        if nearest >= 0 and number - numbers[nearest] <= _NEARBY_LINES:
            return {numbers[nearest]: shorten_line(chunk.get_text(numbers[nearest]))}
    return {}

"""Finds the cause of a failure by applying the diagnosis rules to its log."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from dlc_matrix.analysis.logs import LogChunk, read_chunks
from dlc_matrix.analysis.rules import PLACEHOLDER, Pattern, Rule, Rules
from dlc_matrix.results.model import Diagnosis
from dlc_matrix.util.text import first_line

_EVIDENCE_LINES, _EVIDENCE_WIDTH = 3, 300
_NEARBY_LINES = 40
_PASSING_SUMMARY = Pattern(r"^(?:=+ )?\d+ passed(?:, \d+ (?!error)\w+)* in \d")
_FAILING_SUMMARY = Pattern(r"^(?:=+ )?(?:\d+ \w+, )*\d+ (?:failed|errors?)(?:, \d+ \w+)* in \d")
# NumPy and pip each print a harmless notice that looks like an error.
_ERROR = Pattern(r"^(?:\S+:\d+: )?[\w.]*Error(?:$|: (?!_ARRAY_API|pip's dependency resolver))")


def diagnose(lines: Iterable[str], rules: Rules) -> Diagnosis | None:
    """Return the diagnosis of the first rule that matches anywhere in the log.

    The order of the rules decides, not the order of the lines. The rules list causes before their consequences.
    """
    found: dict[int, Diagnosis] = {}
    seen: set[Pattern] = set()
    chunk = None
    for chunk in read_chunks(lines):
        for rank, rule in enumerate(rules.for_logs):
            if rank not in found and not rule.last and (diagnosis := _apply_rule(rule, chunk)):
                found[rank] = diagnosis
        seen |= {
            marker
            for marker in {_PASSING_SUMMARY, _FAILING_SUMMARY, _ERROR} - seen
            if any(chunk.find(marker, warnings=False))
        }
    for rank, rule in enumerate(rules.for_logs):
        if (rule.alone and seen) or (rule.warning and _PASSING_SUMMARY in seen and _FAILING_SUMMARY not in seen):
            continue
        if diagnosis := _apply_rule(rule, chunk) if rule.last and chunk else found.get(rank):
            return diagnosis
    return None


def diagnose_reason(code: str, message: str, rules: Rules) -> Diagnosis | None:
    """Diagnose a cell's `reason` by its message, or else by its code. Generic codes have no diagnosis."""
    if recognised := diagnose([message], rules):
        return recognised
    if known := rules.for_reasons.get(code):
        return replace(known, evidence=(_shorten(first_line(message)),) if message.strip() else ())
    return None


def _apply_rule(rule: Rule, chunk: LogChunk) -> Diagnosis | None:
    lines: dict[int, str] = {}
    captured: dict[str, str] = {}
    for pattern in rule.match:
        for evidence, groups in islice(_find_matches(rule, pattern, chunk), _EVIDENCE_LINES):
            lines |= evidence
            captured = groups | captured
    if not lines:
        return None
    distinct = dict.fromkeys(lines[number] for number in sorted(lines))
    return replace(
        rule.template,
        cause=PLACEHOLDER.sub(lambda name: captured[name[1]], rule.template.cause),
        fix=PLACEHOLDER.sub(lambda name: captured[name[1]], rule.template.fix),
        evidence=tuple(distinct)[:_EVIDENCE_LINES],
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
        evidence[number] = _shorten(match.string, match.start())
        yield evidence, {name: _shorten(text) for name, text in groups.items()}


def _find_earlier_line(patterns: tuple[Pattern, ...], chunk: LogChunk, number: int) -> dict[int, str]:
    for pattern in patterns:
        numbers = chunk.find_line_numbers(pattern)
        nearest = bisect_right(numbers, number) - 1
        if nearest >= 0 and number - numbers[nearest] <= _NEARBY_LINES:
            return {numbers[nearest]: _shorten(chunk.get_text(numbers[nearest]))}
    return {}


def _shorten(text: str, start: int = 0) -> str:
    """Shorten a line of evidence so that the text at `start` stays visible, and blank out control characters."""
    if len(text) > _EVIDENCE_WIDTH and start > _EVIDENCE_WIDTH // 3:
        text = "..." + text[start - _EVIDENCE_WIDTH // 6 :]
    if len(text) > _EVIDENCE_WIDTH:
        text = text[: _EVIDENCE_WIDTH - 3] + "..."
    return "".join(character if character.isprintable() else " " for character in text)

"""Names the cause of a failure from its log."""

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
# NumPy and pip each have a notice that is worded as an error and stops nothing.
_ERROR = Pattern(r"^(?:\S+:\d+: )?[\w.]*Error(?:$|: (?!_ARRAY_API|pip's dependency resolver))")


def diagnose(lines: Iterable[str], rules: Rules) -> Diagnosis | None:
    """The first rule that the log shows wins, wherever in the log it shows: causes come before their consequences."""
    found: dict[int, Diagnosis] = {}
    seen: set[Pattern] = set()
    passage = None
    for passage in read_chunks(lines):
        for rank, rule in enumerate(rules.for_logs):
            if rank not in found and not rule.last and (diagnosis := _apply(rule, passage)):
                found[rank] = diagnosis
        seen |= {
            sign
            for sign in {_PASSING_SUMMARY, _FAILING_SUMMARY, _ERROR} - seen
            if any(passage.find(sign, warnings=False))
        }
    for rank, rule in enumerate(rules.for_logs):
        if (rule.alone and seen) or (rule.warning and _PASSING_SUMMARY in seen and _FAILING_SUMMARY not in seen):
            continue
        if diagnosis := _apply(rule, passage) if rule.last and passage else found.get(rank):
            return diagnosis
    return None


def diagnose_reason(code: str, message: str, rules: Rules) -> Diagnosis | None:
    """For a cell's `reason`. Codes that only say that something failed have no diagnosis of their own."""
    if recognised := diagnose([message], rules):
        return recognised
    if known := rules.for_reasons.get(code):
        return replace(known, evidence=(_clip(first_line(message)),) if message.strip() else ())
    return None


def _apply(rule: Rule, passage: LogChunk) -> Diagnosis | None:
    shown: dict[int, str] = {}
    captured: dict[str, str] = {}
    for pattern in rule.match:
        for evidence, groups in islice(_find_matches(rule, pattern, passage), _EVIDENCE_LINES):
            shown |= evidence
            captured = groups | captured
    if not shown:
        return None
    distinct = dict.fromkeys(shown[number] for number in sorted(shown))
    return replace(
        rule.advice,
        cause=PLACEHOLDER.sub(lambda name: captured[name[1]], rule.advice.cause),
        fix=PLACEHOLDER.sub(lambda name: captured[name[1]], rule.advice.fix),
        evidence=tuple(distinct)[:_EVIDENCE_LINES],
    )


def _find_matches(rule: Rule, pattern: Pattern, passage: LogChunk) -> Iterator[tuple[dict[int, str], dict[str, str]]]:
    """For each line that meets the whole rule: the evidence by line number, and what was captured."""
    for number, match in passage.find(pattern, warnings=rule.warning):
        if any(exception.regex.search(match.string) for exception in rule.unless):
            continue
        if rule.last and number != passage.last:
            continue
        evidence: dict[int, str] = {}
        groups = match.groupdict("")
        if rule.after and not (evidence := _find_earlier_line(rule.after, passage, number)):
            continue
        if rule.raised_in:
            file = passage.raised_in(number)
            if not (place := next(filter(None, (path.regex.search(file) for path in rule.raised_in)), None)):
                continue
            groups |= place.groupdict("")
        evidence[number] = _clip(match.string, match.start())
        yield evidence, {name: _clip(text) for name, text in groups.items()}


def _find_earlier_line(patterns: tuple[Pattern, ...], passage: LogChunk, number: int) -> dict[int, str]:
    for pattern in patterns:
        mentions = passage.mentions(pattern)
        nearest = bisect_right(mentions, number) - 1
        if nearest >= 0 and number - mentions[nearest] <= _NEARBY_LINES:
            return {mentions[nearest]: _clip(passage.text(mentions[nearest]))}
    return {}


def _clip(text: str, start: int = 0) -> str:
    """`start` is where the part that matters begins."""
    if len(text) > _EVIDENCE_WIDTH and start > _EVIDENCE_WIDTH // 3:
        text = "..." + text[start - _EVIDENCE_WIDTH // 6 :]
    if len(text) > _EVIDENCE_WIDTH:
        text = text[: _EVIDENCE_WIDTH - 3] + "..."
    return "".join(character if character.isprintable() else " " for character in text)

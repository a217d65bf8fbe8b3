"""Joins the results that several shards have for the parts of one cell."""

from collections.abc import Sequence
from dataclasses import replace

from dlc_matrix.analysis.merging import rank_result
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import OUTCOME_RANKS, PARTS_DEVIATION, Case, CellResult, Reason, Split, Status
from dlc_matrix.results.parts import check_agreement, describe_share, name_parts
from dlc_matrix.results.verdict import Verdict, judge_failures, judge_no_pass, judge_pass


def join_parts(results: Sequence[CellResult]) -> list[CellResult]:
    """Replace the results that have only some of a cell's parts by one. It does not pass unless it has all parts."""
    shares = [(result, result.split) for result in results if result.split and result.lacks_parts]
    whole = [result for result in results if not result.lacks_parts]
    counts = sorted({split.count for _, split in shares})
    return [*whole, *(_join([pair for pair in shares if pair[1].count == count]) for count in counts)]


def _join(shares: Sequence[tuple[CellResult, Split]]) -> CellResult:
    shares = sorted(shares, key=lambda pair: [part.index for part in pair[1].parts])
    finished = {part.index: part for _, split in shares for part in split.parts if part.finished}
    cases = _join_cases([result for result, _ in shares])
    # A shard that did not finish no longer counts once it has been run again.
    shares = [
        (result, split)
        for result, split in shares
        if result.status is not Status.NOT_RUN
        or any(part.finished or part.index not in finished for part in split.parts)
    ]
    results = [result for result, _ in shares]
    parts = {part.index: part for _, split in shares for part in split.parts} | finished
    setups = tuple(dict.fromkeys(setup for _, split in shares for setup in split.setups))
    split = Split(shares[0][1].count, tuple(parts[index] for index in sorted(parts)), setups)
    deviations = (item for result in results for item in result.deviations if item.kind != PARTS_DEVIATION)
    joined = replace(
        max(results, key=rank_result),
        cases=cases,
        deviations=tuple(dict.fromkeys(deviations)),
        imported={name: version for result in results for name, version in result.imported.items()},
        seconds=sum(part.seconds for part in split.parts),
        gpus=tuple(dict.fromkeys(gpu for result in results for gpu in result.gpus)),
        fingerprint=None,
        reused=all(result.reused for result in results),
        log_metrics=tuple(dict(metric for result in results for metric in result.log_metrics).items()),
        notes=tuple(dict.fromkeys(note for result in results for note in result.notes)),
        masked_matches={test: found for result in results for test, found in result.masked_matches.items()},
        name_changes=tuple(dict.fromkeys(change for result in results for change in result.name_changes)),
        split=split,
    )
    status, reason = _judge(joined, shares)
    if joined.lacks_parts and reason.code != ReasonCode.MISSING:
        joined = replace(joined, deviations=(*joined.deviations, describe_share(split)))
    # `allow-failure` excuses a failure, but not a lost shard.
    allowed = not joined.lacks_parts and (joined.allow_failure if status.failing else _is_excused(results, reason))
    return replace(joined, status=status, reason=reason, allowed=allowed)


def _join_cases(results: Sequence[CellResult]) -> tuple[Case, ...]:
    """Every part reports the same collection errors and skipped modules. A repeated test keeps its worst outcome."""
    best: dict[str, tuple[tuple[bool, int], Case]] = {}
    for result in results:
        for case in result.cases:
            interrupted = case.not_reached or (case.unfinished and result.status is Status.NOT_RUN)
            rank = (not interrupted, OUTCOME_RANKS[case.outcome])
            if case.id not in best or rank > best[case.id][0]:
                best[case.id] = rank, case
    return tuple(sorted((case for _, case in best.values()), key=lambda case: case.id.partition("::")[0]))


def _judge(joined: CellResult, shares: Sequence[tuple[CellResult, Split]]) -> Verdict:
    count = shares[0][1].count
    failing = [result for result, _ in shares if result.status.failing]
    if stopped := [result for result in failing if result.reason.code != ReasonCode.TESTS_FAILED]:
        return stopped[0].status, stopped[0].reason
    finished = [part for _, split in shares for part in split.parts if part.finished]
    divided = [part for part in finished if part.collection or not failing]
    if divided and (difference := check_agreement(divided, lambda *_: None)):
        return difference
    if failing:
        failed = len(joined.failed_cases)
        verdicts = ((Status.FAILED, result.reason) for result in failing if len(result.failed_cases) == failed)
        return next(verdicts, judge_failures(failed))
    if missing := set(range(1, count + 1)) - {part.index for part in finished}:
        for result, split in shares:
            explains = result.status is Status.NOT_RUN and result.reason.code != ReasonCode.MISSING
            if explains and any(part.index in missing for part in split.parts):
                return result.status, result.reason
        message = f"no report has {name_parts(missing)} of {count}; look for the shard that did not finish"
        return Status.NOT_RUN, Reason(ReasonCode.MISSING, message)
    if passed := joined.counts["passed"]:
        return judge_pass(passed, deviated=bool(joined.deviations))
    return judge_no_pass(joined.cases)


def _is_excused(results: Sequence[CellResult], reason: Reason) -> bool:
    """Whether the matrix allows each part that did not run not to, as `without-gpu = "skip"` does."""
    unrun = [result for result in results if result.status is Status.NOT_RUN]
    return any(result.reason == reason for result in unrun) and all(result.allowed for result in unrun)

"""The words that every report uses for a result."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

from dlc_matrix.analysis.causes import Cause, Finding
from dlc_matrix.analysis.changes import CellChange, Comparison, MetricChange
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.errors import ExitCode
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.reports.omissions import ONLY_FAILED_NOTE
from dlc_matrix.results.model import HARNESS_NAME, NOT_REACHED, CellResult, Diagnosis, RunMetadata, Status
from dlc_matrix.runtimes.registry import uses_lock
from dlc_matrix.util.text import first_line, join_names, pluralize

# So that no report relies on colour.
STATUS_SYMBOLS = dict.fromkeys(Status, "✗") | {Status.PASSED: "✓", Status.PARTIAL: "◐", Status.NOT_RUN: "○"}
_MAX_FLAKY = 10
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# What XML 1.0 forbids, and what a terminal would act on.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def make_printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: f"#x{ord(found[0]):02X}", _COLOURS.sub("", text))


def format_headline(run: RunResult) -> str:
    results, code = run.results, run.code
    tally = Counter(result.status for result in results)
    parts = ", ".join(f"{tally[status]} {status}" for status in Status if tally[status])
    if run.left_out:
        parts += f"; {len(run.left_out)} more left out"
    if any(result.only_failed for result in results):
        parts += "; only the tests that failed last time"
    return f"{pluralize(len(results), 'cell')}: {parts} ({'cancelled, ' * (code is ExitCode.CANCELLED)}exit {code})"


def format_status(result: CellResult) -> str:
    return result.status + " (allowed)" * result.allowed + " (reused)" * result.reused


def format_test_counts(result: CellResult) -> str:
    unreached = sum(case.not_reached for case in result.cases)
    # The numbers are those of results.json, where a flaky test has passed and one that was not reached is skipped.
    among = {"passed": (len(result.flaky), "flaky"), "skipped": (unreached, NOT_REACHED)}
    words = []
    for outcome, count in result.counts.items():
        some, remark = among.get(outcome, (0, ""))
        if count:
            tally = pluralize(count, "error") if outcome == "errors" else f"{count} {outcome}"
            words.append(f"{tally} ({some} {remark})" if some else tally)
    return ", ".join(words) or "none ran"


def list_notes(result: CellResult) -> list[str]:
    """All that keeps a cell from a plain pass, a line each. Its failed tests are told with their causes."""
    notes = (
        []
        if result.status.passing or result.reason.code == ReasonCode.TESTS_FAILED
        else [first_line(result.reason.message)]
    )
    notes += map(str, result.deviations)
    notes += [f"ignored the bound {bound}" for bound in result.ignored_bounds]
    notes += result.notes
    if result.only_failed:
        notes.append(ONLY_FAILED_NOTE)
    notes += [f"flaky: {test} passed on a retry" for test in result.flaky[:_MAX_FLAKY]]
    if len(result.flaky) > _MAX_FLAKY:
        notes.append(f"flaky: {len(result.flaky) - _MAX_FLAKY} more, which results.json lists")
    if result.skipped_for_gpus:
        notes.append(f"{pluralize(result.skipped_for_gpus, 'test')} skipped for want of GPUs")
    if result.skipped_for_packages:
        notes.append(f"{pluralize(result.skipped_for_packages, 'test')} skipped by dlc-matrix's requires mark")
    notes += [
        f"dlc-matrix took over the project's own {mark} mark, and skipped {pluralize(count, 'test')}; "
        f'to leave the mark to the project, set env.DLC_MATRIX_DISABLE_MARKS = "{mark}"'
        for mark, count in result.skipped_by_shared_marks.items()
    ]
    return [make_printable(note) for note in notes]


_MAX_NAMES = 2
# Apart from `reports`, so that a look at one failure leaves the whole run to compare with.
RERUN_DIRECTORY = "again"
_BLAME_NAMES = {"host": "this host", "image": "the image", "test": "the test", "versions": "the versions"}
_STATUS_VERBS = {
    Status.CRASHED: ("crashes", "crash"),
    Status.TIMED_OUT: ("times out", "time out"),
    Status.BUILD_FAILED: ("does not build", "do not build"),
    Status.NOT_RUN: ("did not run", "did not run"),
}


def describe_finding(finding: Finding) -> str:
    several = len(finding.tests or finding.cells) > 1
    verb = _STATUS_VERBS.get(finding.status, ("fails", "fail"))[several] + " in this way" * bool(finding.other_failures)
    if finding.tests:
        names = list(dict.fromkeys(map(shorten_test_id, finding.tests)))
        rest = len(finding.tests) - len(names[:_MAX_NAMES])
        subject = join_names([*names[:_MAX_NAMES], *[f"{rest} more"] * bool(rest)])
    else:
        subject = pluralize(len(finding.cells), "cell")
    attribution = finding.attribution
    if finding.tests and finding.other_failures and not finding.passing:
        total = len(finding.cells) + finding.other_failures
        return f"{subject} {verb} in {len(finding.cells)} of {total} cells, and in another way in the rest"
    if attribution and (finding.tests or attribution.rule):
        return f"{subject} {verb} {attribution.when}"
    return f"{subject} {verb}" + (
        f": {attribution.no_rule_reason}" if attribution and attribution.no_rule_reason else ""
    )


def describe_evidence(finding: Finding) -> str:
    """How much the sentence stands on."""
    unsettled = (
        "The reduced grid cannot tell which axis causes this; "
        f"the settle command runs {len(finding.settling_cells)} cells that vary each suspect axis in turn."
    )
    if not (finding.attribution and finding.attribution.rule):
        return unsettled if finding.settling_cells else ""
    otherwise = f"; another cause hides it in {finding.other_failures}" * bool(finding.other_failures)
    tally = f"Seen in {pluralize(len(finding.cells), 'cell')}, and absent from {finding.passing}{otherwise}."
    return " ".join(filter(None, [tally, finding.attribution.caveat, unsettled if finding.settling_cells else ""]))


def shorten_test_id(test: str) -> str:
    address, bracket, parameters = test.partition("[")
    if address.startswith("command::"):
        return f"`{parameters[:-1][:60]}`"
    return (address.rpartition("::")[2] + bracket + parameters)[:120]


def format_title(cause: Cause) -> str:
    return cause.message[:300] or "no message"


def describe_blame(diagnosis: Diagnosis) -> str:
    return f"{diagnosis.kind}, probably due to {_BLAME_NAMES[diagnosis.blame]}"


def describe_main_finding(explanation: RunResult) -> str | None:
    """The one sentence, if there is a failure to tell of."""
    return next((describe_finding(found) for cause in explanation.causes for found in cause.findings), None)


def suggest_commands(finding: Finding, origin: RunMetadata | None) -> dict[str, str]:
    """By what each is for. Nothing is known of how another tool's reports came to be."""
    if origin is None or finding.attribution is None or finding.cells[0] not in origin.planned:
        return {}
    options = ["-f", origin.file] * (origin.file != "matrix.toml") + ["--strict"] * origin.strict
    options += ["--runtime", origin.runtime] if origin.runtime else []
    options += [word for replacement in origin.replacements for word in ("--with", replacement)]
    narrowed = _build_pytest_args(origin, _select_failed_test(finding))
    # A gate fails without its metric, so `run` keeps the tests that record it. `bisect` allows for that itself.
    tail = _build_pytest_args(origin, []) if finding.has_gates else narrowed
    rerun = [*options, "--out", f"reports/{RERUN_DIRECTORY}", *tail]
    locked = uses_lock(origin.runtime)
    # The host runtime often has only one cell, which needs no name unless a cover might leave it out.
    cells = [finding.cells[0], *finding.baselines] if locked or origin.left_out else []
    commands = {"repeat": ["run", *cells, *rerun]}
    if finding.settling_cells:
        commands["settle"] = ["run", *dict.fromkeys([*finding.settling_cells, *finding.baselines]), *rerun]
    # A bisection runs one cell, which has nothing to drift from.
    if (
        locked
        and (gap := finding.attribution.bisect_range)
        and finding.status is not Status.BUILD_FAILED
        and not finding.baselines
    ):
        ends = ["--package", gap.package, "--good", gap.good, "--bad", gap.bad]
        commands["bisect"] = ["bisect", gap.cell, *ends, *options, *narrowed]
    return {purpose: shlex.join(["dlc-matrix", *words]) for purpose, words in commands.items()}


def _build_pytest_args(origin: RunMetadata, choice: list[str]) -> list[str]:
    chosen = [*origin.pytest_args, *choice * (list(origin.pytest_args[-2:]) != choice)]
    return ["--", *chosen] if chosen else []


def _select_failed_test(finding: Finding) -> list[str]:
    """By -k: a node id would add to the matrix's `tests`, not choose among them."""
    test = finding.tests[0] if finding.tests else ""
    if test.startswith((f"{HARNESS_NAME}::", "command")) or "::" not in test:
        return []
    name = shorten_test_id(test)
    name = name if re.fullmatch(r"[\w+.\[\]-]+", name) else name.partition("[")[0]
    return ["-k", name] if re.fullmatch(r"\w[\w+.\[\]-]*", name) else []


def summarize_comparison(comparison: Comparison) -> str:
    new = f"; {pluralize(len(comparison.new_cells), 'cell')} new" * bool(comparison.new_cells)
    other = "; pytest had other arguments, so no test counts as vanished" * (not comparison.same_tests)
    changed = f"{len(comparison.cells)} of {pluralize(comparison.compared, 'cell')} changed"
    return f"Against {comparison.baseline}: {changed}{new}{other}"


def describe_changes(change: CellChange, most: int) -> list[tuple[str, str]]:
    """Each a heading and what is under it, with at most `most` items."""
    packages = [f"{one.name} {one.before or 'none'} -> {one.after or 'none'}" for one in change.packages]
    items: dict[str, Sequence[str]] = {
        "status": [f"{change.before} -> {change.after}"] * (change.before != change.after),
        "reason": [" -> ".join(change.reasons)] if change.reasons else [],
        "new failures": list(map(shorten_test_id, change.new_failures)),
        "fixed": list(map(shorten_test_id, change.fixed)),
        "vanished": list(map(shorten_test_id, change.vanished)),
        "began to skip": list(map(shorten_test_id, change.began_to_skip)),
        "packages": packages,
        "metrics": list(map(_describe_metric_change, change.metrics)),
    }
    return [
        (heading, ", ".join(found[:most]) + f" and {len(found) - most} more" * (len(found) > most))
        for heading, found in items.items()
        if found
    ]


def _describe_metric_change(change: MetricChange) -> str:
    ends = (change.before, change.after)
    # With as many digits as it takes to see the change.
    digits = next((n for n in (4, 8) if len({f"{v:.{n}g}" if v is not None else "" for v in ends}) > 1), 17)
    before, after = ("none" if value is None else f"{value:.{digits}g}" for value in ends)
    return f"{change.name}{f' of {shorten_test_id(change.test)}' if change.test else ''} {before} -> {after}"

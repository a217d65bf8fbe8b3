"""The text that all report formats share: headlines, notes, findings, suggested commands and changes."""

import argparse
import re
import shlex
from collections import Counter
from collections.abc import Sequence

from dlc_matrix.analysis.causes import Cause, Finding
from dlc_matrix.analysis.changes import CellChange, Comparison, MetricChange
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.errors import ExitCode
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.reports.model_outputs import describe_difference
from dlc_matrix.reports.omissions import ONLY_FAILED_NOTE
from dlc_matrix.results.model import HARNESS_NAME, NOT_REACHED, CellResult, Diagnosis, RunMetadata, Status
from dlc_matrix.runtimes.registry import uses_lock
from dlc_matrix.util.text import first_line, format_duration, join_names, make_printable, pluralize

# Each status has a symbol, so that no report relies on colour.
STATUS_SYMBOLS = dict.fromkeys(Status, "✗") | {Status.PASSED: "✓", Status.PARTIAL: "◐", Status.NOT_RUN: "○"}
_MAX_FLAKY, _MAX_NAMES = 10, 2
# Suggested reruns write to this subdirectory, so that they do not replace the full run's reports.
RERUN_DIRECTORY = "again"
_BLAME_NAMES = {"host": "this host", "image": "the image", "test": "the test", "versions": "the versions"}
_STATUS_VERBS = {
    Status.CRASHED: ("crashes", "crash"),
    Status.TIMED_OUT: ("times out", "time out"),
    Status.BUILD_FAILED: ("does not build", "do not build"),
    Status.NOT_RUN: ("did not run", "did not run"),
}
# The id of a command, or of a case in its JUnit report.
_COMMAND_ID = re.compile(r"command(?:::|\d+(?:\.|::))")


def format_status_counts(results: Sequence[CellResult]) -> str:
    tally = Counter(result.status for result in results)
    return ", ".join(f"{tally[status]} {status}" for status in Status if tally[status])


def format_headline(run: RunResult) -> str:
    results, code = run.results, run.code
    parts = format_status_counts(results)
    if run.left_out:
        parts += f"; {len(run.left_out)} more left out"
    if any(result.only_failed for result in results):
        parts += "; only the tests that failed last time"
    ending = f"cancelled, exit {code}" if code is ExitCode.CANCELLED else f"exit {code}"
    return f"{pluralize(len(results), 'cell')}: {parts} ({ending})"


def format_status(result: CellResult) -> str:
    text = str(result.status)
    if result.allowed:
        text += " (allowed)"
    if result.reused:
        text += " (reused)"
    return text


def format_test_counts(result: CellResult) -> str:
    unreached = sum(case.not_reached for case in result.notable_cases)
    # The numbers are those of results.json, where a flaky test has passed and one that was not reached is skipped.
    subsets = {"passed": (len(result.flaky), "flaky"), "skipped": (unreached, NOT_REACHED)}
    parts = []
    for outcome, count in result.counts.items():
        subset_size, remark = subsets.get(outcome, (0, ""))
        if count:
            text = pluralize(count, "error") if outcome == "errors" else f"{count} {outcome}"
            parts.append(f"{text} ({subset_size} {remark})" if subset_size else text)
    return ", ".join(parts) or "none ran"


def list_notes(result: CellResult) -> list[str]:
    """Return one line for each thing that qualifies the cell's status. Failed tests are reported with their causes."""
    notes = (
        []
        if result.status.passing or result.reason.code == ReasonCode.TESTS_FAILED
        else [first_line(result.reason.message)]
    )
    notes += map(str, result.deviations)
    notes += [f"ignored the bound {bound}" for bound in result.ignored_bounds]
    notes += result.notes
    if result.split and not result.lacks_parts and all(part.finished for part in result.split.parts):
        longest = format_duration(max(part.seconds for part in result.split.parts))
        notes.append(f"ran in {result.split.count} parts, of which the longest took {longest}")
    if result.only_failed:
        notes.append(ONLY_FAILED_NOTE)
    notes += [f"flaky: {test} passed on a retry" for test in result.flaky[:_MAX_FLAKY]]
    if len(result.flaky) > _MAX_FLAKY:
        notes.append(f"flaky: {len(result.flaky) - _MAX_FLAKY} more, which results.json lists")
    if result.skipped_for_gpus:
        notes.append(f"{pluralize(result.skipped_for_gpus, 'test')} skipped for lack of GPUs")
    if result.skipped_for_packages:
        notes.append(f"{pluralize(result.skipped_for_packages, 'test')} skipped by dlc-matrix's requires mark")
    notes += [
        f"dlc-matrix took over the project's own {mark} mark, and skipped {pluralize(count, 'test')}; "
        f'to leave the mark to the project, set env.DLC_MATRIX_DISABLE_MARKS = "{mark}"'
        for mark, count in result.skipped_by_shared_marks.items()
    ]
    return [make_printable(note) for note in notes]


def describe_finding(finding: Finding) -> str:
    several = len(finding.tests or finding.cells) > 1
    verb = _STATUS_VERBS.get(finding.status, ("fails", "fail"))[several]
    if finding.other_failures:
        verb += " in this way"
    if finding.tests:
        names = list(dict.fromkeys(map(shorten_test_id, finding.tests)))[:_MAX_NAMES]
        if rest := len(finding.tests) - len(names):
            names.append(f"{rest} more")
        subject = join_names(names)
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
    """Say how many cells support the finding's rule, and which other rules fit as well."""
    unsettled = (
        "The reduced grid cannot tell which axis causes this; "
        f"the settle command runs {len(finding.settling_cells)} cells that vary each suspect axis in turn."
    )
    if not (finding.attribution and finding.attribution.rule):
        return unsettled if finding.settling_cells else ""
    hidden = f"; another cause hides it in {finding.other_failures}" if finding.other_failures else ""
    counts = f"Seen in {pluralize(len(finding.cells), 'cell')}, and absent from {finding.passing}{hidden}."
    return " ".join(filter(None, [counts, finding.attribution.caveat, unsettled if finding.settling_cells else ""]))


def shorten_test_id(test: str) -> str:
    address, bracket, parameters = test.partition("[")
    if address.startswith("command::"):
        return f"`{parameters[:-1][:60]}`"
    return (address.rpartition("::")[2] + bracket + parameters)[:120]


def format_title(cause: Cause) -> str:
    return cause.message[:300] or "no message"


def describe_origin(diagnosis: Diagnosis) -> str:
    """Return, for example, "TypeError in torch, called from peft, at train.py:12", or "" if there is no traceback."""
    if not (diagnosis.exception and (diagnosis.raised_in or diagnosis.location)):
        return ""
    parts = [
        f"{diagnosis.exception} in {diagnosis.raised_in}" if diagnosis.raised_in else diagnosis.exception,
        diagnosis.called_from and f"called from {diagnosis.called_from}",
        diagnosis.location and f"at {diagnosis.location}",
    ]
    return ", ".join(filter(None, parts))


def describe_blame(diagnosis: Diagnosis) -> str:
    return f"{diagnosis.kind}, probably due to {_BLAME_NAMES[diagnosis.blame]}"


def describe_main_finding(run: RunResult) -> str | None:
    """Return the sentence for the most widespread failure, or None if nothing failed."""
    finding = next((found for cause in run.causes for found in cause.findings), None)
    if finding and finding.attribution and finding.attribution.alternatives:
        return f"{describe_finding(finding)}, but other differences between the cells fit as well"
    return describe_finding(finding) if finding else None


def suggest_commands(finding: Finding, metadata: RunMetadata | None) -> dict[str, str]:
    """Return the commands that investigate a finding, by purpose. There are none for other tools' reports."""
    if metadata is None or finding.attribution is None or finding.cells[0] not in metadata.planned:
        return {}
    options = ["-f", metadata.file] if metadata.file != "matrix.toml" else []
    options += ["--strict"] if metadata.strict else []
    options += ["--runtime", metadata.runtime] if metadata.runtime else []
    options += [word for replacement in metadata.replacements for word in ("--with", replacement)]
    narrowed = _build_pytest_args(metadata, _name_failed_test(finding))
    # A gate fails without its metric, so `run` keeps the tests that record it. `bisect` handles that itself.
    pytest_args = _build_pytest_args(metadata, None) if finding.has_gates else narrowed
    rerun = [*options, "--out", f"reports/{RERUN_DIRECTORY}", *pytest_args]
    locked = uses_lock(metadata.runtime)
    # The host runtime often has only one cell, which needs no name unless a cover might leave it out.
    cells = [finding.cells[0], *finding.baselines] if locked or metadata.left_out else []
    commands = {"repeat": ["run", *cells, *rerun]}
    if finding.settling_cells:
        commands["settle"] = ["run", *dict.fromkeys([*finding.settling_cells, *finding.baselines]), *rerun]
    # `bisect` runs a single cell, so it cannot evaluate a gate that needs a baseline.
    if (
        locked
        and (gap := finding.attribution.bisect_range)
        and finding.status is not Status.BUILD_FAILED
        and not finding.baselines
    ):
        bounds = ["--package", gap.package, "--good", gap.good, "--bad", gap.bad]
        commands["bisect"] = ["bisect", gap.cell, *bounds, *options, *narrowed]
    return {purpose: shlex.join(["dlc-matrix", *argv]) for purpose, argv in commands.items()}


def _build_pytest_args(metadata: RunMetadata, test_name: str | None) -> list[str]:
    arguments = _narrow_to_test(metadata.pytest_args, test_name) if test_name else metadata.pytest_args
    return ["--", *arguments] if arguments else []


def _narrow_to_test(arguments: Sequence[str], name: str) -> list[str]:
    """pytest uses only its last `-k`, so a second one would bring back the tests that the first deselected."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("-k", nargs="?")
    options, others = parser.parse_known_args(arguments)
    expression = options.k.strip() if options.k else name
    if expression != name and not expression.startswith(f"{name} and ("):
        expression = f"{name} and ({expression})"
    return [*others, "-k", expression]


def _name_failed_test(finding: Finding) -> str | None:
    """Return the name by which `-k` selects the first failed test, or None if it cannot."""
    test = finding.tests[0] if finding.tests else ""
    if test.startswith(f"{HARNESS_NAME}::") or _COMMAND_ID.match(test) or "::" not in test:
        return None
    name = shorten_test_id(test)
    name = name if re.fullmatch(r"[\w+.\[\]-]+", name) else name.partition("[")[0]
    return name if re.fullmatch(r"\w[\w+.\[\]-]*", name) else None


def summarize_comparison(comparison: Comparison) -> str:
    parts = [f"{len(comparison.cells)} of {pluralize(comparison.compared, 'cell')} changed"]
    if comparison.new_cells:
        parts.append(f"{pluralize(len(comparison.new_cells), 'cell')} new")
    if not comparison.same_tests:
        parts.append("pytest had different arguments, so no test counts as vanished")
    return f"Against {comparison.baseline}: {'; '.join(parts)}"


def describe_changes(change: CellChange, max_items: int) -> list[tuple[str, str]]:
    """Return a heading and its text for each kind of change, with at most `max_items` items in each."""
    packages = [
        f"{package.name} {package.before or 'none'} -> {package.after or 'none'}" for package in change.packages
    ]
    items: dict[str, Sequence[str]] = {
        "status": [f"{change.before} -> {change.after}"] if change.before != change.after else [],
        "reason": [" -> ".join(change.reasons)] if change.reasons else [],
        "new failures": list(map(shorten_test_id, change.new_failures)),
        "failing, and not run before": list(map(shorten_test_id, change.first_failures)),
        "fixed": list(map(shorten_test_id, change.fixed)),
        "vanished": list(map(shorten_test_id, change.vanished)),
        "began to skip": list(map(shorten_test_id, change.began_to_skip)),
        "packages": packages,
        "metrics": list(map(_describe_metric_change, change.metrics)),
        "models": [f"in {shorten_test_id(found.test)}, {describe_difference(found)}" for found in change.models],
    }
    return [(heading, _join_first(found, max_items)) for heading, found in items.items() if found]


def _join_first(items: Sequence[str], count: int) -> str:
    text = ", ".join(items[:count])
    return f"{text} and {len(items) - count} more" if len(items) > count else text


def _describe_metric_change(change: MetricChange) -> str:
    values = (change.before, change.after)
    # Use enough digits to make the change visible.
    digits = next((n for n in (4, 8) if len({f"{v:.{n}g}" if v is not None else "" for v in values}) > 1), 17)
    before, after = ("none" if value is None else f"{value:.{digits}g}" for value in values)
    return f"{change.name}{f' of {shorten_test_id(change.test)}' if change.test else ''} {before} -> {after}"

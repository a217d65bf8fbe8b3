"""`dlc-matrix history` shows how each test has fared over the stored runs."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from dlc_matrix.analysis.trends import TestHistory, summarize_tests
from dlc_matrix.cli import options
from dlc_matrix.cli.output import align_columns, print_json, print_styled, print_warning
from dlc_matrix.errors import ExitCode, UsageError
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import make_printable, pluralize
from dlc_matrix.workflows.history import load_folders, load_store, save

HISTORY_FORMAT = 1
_MAX_ROWS = 50


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "directories",
        nargs="*",
        default=[],
        type=Path,
        metavar="DIR",
        help="a run's reports, a directory of runs, or a history (default: the history in --out)",
    )
    parser.add_argument("--save", action="store_true", help="also add the runs in each DIR to the history in --out")
    options.add_out(parser)
    options.add_json(parser)


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    reports = ReportDirectory(arguments.out)
    if arguments.save and not arguments.directories:
        raise UsageError("--save adds other runs to the history; name the directories that have their reports")
    if arguments.directories:
        records = load_folders(arguments.directories, print_warning)
    else:
        records = load_store(reports, print_warning)
    if arguments.save:
        save(records, reports)
    tests = summarize_tests(records, only_troubled=not arguments.json)
    if arguments.json:
        print_json({"format": HISTORY_FORMAT, "runs": len(records), "tests": list(map(_encode_test, tests))})
    else:
        _print_tests(tests, len(records))
    return ExitCode.OK


def _encode_test(test: TestHistory) -> dict[str, object]:
    return {**vars(test), "flaky": test.flaky}


def _print_tests(tests: Sequence[TestHistory], runs: int) -> None:
    """Print the tests that are failing now, then the flaky ones, and then those that have been fixed."""
    ordered = sorted(tests, key=lambda test: (not test.first_failed, -test.flaky_runs / test.runs, -test.failures))
    rows = [("test", "cell", "runs", "failures", "flaky", "failing since (UTC)")]
    for test in ordered[:_MAX_ROWS]:
        rate = f"{test.flaky_runs / test.runs:.0%}" if test.flaky else "no"
        since = (test.first_failed or "")[:16].replace("T", " ")
        rows.append((test.test, test.cell, str(test.runs), str(test.failures), rate, since))
    if tests:
        header, *lines = align_columns([list(map(make_printable, row)) for row in rows])
        print_styled(header, "bold")
        print(*lines, sep="\n")
        if len(tests) > _MAX_ROWS:
            print(f"and {len(tests) - _MAX_ROWS} more, which --json lists")
        print()
    failing = len({test.test for test in tests if test.first_failed})
    flaky = len({test.test for test in tests if test.flaky})
    print_styled(f"{pluralize(runs, 'run')}: {pluralize(failing, 'test')} failing, {flaky} flaky", "bold")

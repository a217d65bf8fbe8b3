"""`dlc-matrix report` merges stored runs into one verdict."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from dlc_matrix.cli import options
from dlc_matrix.cli.output import print_warning
from dlc_matrix.cli.verdict import print_verdict
from dlc_matrix.errors import ExitCode
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.explain import load_baseline, make_rules_loader
from dlc_matrix.workflows.report import ReportOptions, report
from dlc_matrix.workflows.stale_reports import replacing_last_merge


def add_arguments(parser: ArgumentParser) -> None:
    options.add_file_for_rules(parser)
    parser.add_argument(
        "directories", nargs="+", type=Path, metavar="DIR", help="a run's reports, or a directory of runs or of cells"
    )
    parser.add_argument(
        "--plan", type=Path, metavar="FILE", help="the output of `plan --json`; fail if any of its cells is missing"
    )
    options.add_out(parser)
    options.add_baseline(parser)
    options.add_github(parser)


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    reports = ReportDirectory(arguments.out)
    with replacing_last_merge(reports, arguments.directories):
        baseline = load_baseline(arguments.baseline) if arguments.baseline else None
        rules = make_rules_loader(arguments.file)
        settings = ReportOptions(reports, rules, arguments.plan, baseline, arguments.file.parent)
        run = report(arguments.directories, settings, print_warning, cancellation)
    print_verdict(run, arguments.out, github=arguments.github)
    return run.code

"""`dlc-matrix explain` names the cause of a failure in any log."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from dlc_matrix.cli import options
from dlc_matrix.cli.output import print_json
from dlc_matrix.cli.verdict import format_diagnosis
from dlc_matrix.errors import ExitCode
from dlc_matrix.reports.results_json import encode_diagnosis
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.explain import explain_log, make_rules_loader


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    options.add_file_for_rules(parser)
    parser.add_argument("log", metavar="LOG", help="a file, or - for standard input")
    parser.add_argument("--rules", type=Path, metavar="FILE", help="your own rules (default: matrix.rules.toml)")


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    rules = make_rules_loader(arguments.file, arguments.rules)()
    log = sys.stdin.buffer if arguments.log == "-" else Path(arguments.log)
    diagnosis = explain_log(log, rules, cancellation)
    if arguments.json:
        print_json(encode_diagnosis(diagnosis))
    elif diagnosis:
        print(*format_diagnosis(diagnosis), sep="\n")
    else:
        print("found no failure that can be diagnosed; to add a rule, see docs/reference/diagnosis.md in dlc-matrix")
    return ExitCode.OK

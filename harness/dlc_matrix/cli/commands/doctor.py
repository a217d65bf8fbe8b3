"""`dlc-matrix doctor` checks whether this host can run the matrix."""

import dataclasses
from argparse import ArgumentParser, Namespace
from pathlib import Path

from dlc_matrix.cli import options
from dlc_matrix.cli.output import print_json, print_styled
from dlc_matrix.errors import ExitCode
from dlc_matrix.host.network import Network
from dlc_matrix.runtimes.registry import list_runtimes
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import pluralize
from dlc_matrix.workflows.doctor import Finding, examine
from dlc_matrix.workflows.host_needs import find_host_needs, list_runtime_checks
from dlc_matrix.workflows.project import Project

_STYLES = {"fault": "red", "warning": "yellow"}


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    options.add_file(parser)
    parser.add_argument("--strict", action="store_true", help="also check what the matrix can do without")
    parser.add_argument("--runtime", choices=list_runtimes("doctor"), help="check only what this runtime needs")


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    project = None
    if arguments.file.exists() or arguments.file != options.DEFAULT_MATRIX:
        project = Project(arguments.file, cancellation)
        network = project.network().with_indexes(project.default_indexes)
    else:
        network = Network.from_environment(Path.cwd())
    findings = []
    needs = find_host_needs(project, arguments.runtime, strict=arguments.strict)
    runtime_checks = list_runtime_checks(project, arguments.runtime, network, cancellation)
    for finding in examine(network, needs, cancellation, runtime_checks):
        findings.append(finding)
        if not arguments.json:
            _print_finding(finding)
    faults = sum(finding.level == "fault" for finding in findings)
    if arguments.json:
        print_json({"format": 1, "checks": list(map(dataclasses.asdict, findings))})
    elif faults:
        print(f"\n{pluralize(faults, 'fault')} would stop a run")
    else:
        print("\n0 faults")
    return ExitCode.NOT_RUN if faults else ExitCode.OK


def _print_finding(finding: Finding) -> None:
    cause, _, fix = finding.message.partition("; ")
    text = f"{finding.level:11}{finding.check:15}{cause}"
    if fix:
        text += f"\n{'':26}fix: {fix}"
    print_styled(text, _STYLES.get(finding.level, ""))

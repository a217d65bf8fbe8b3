"""The commands that need no matrix."""

import dataclasses
import json
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from dlc_matrix.cli.tables import print_styled
from dlc_matrix.errors import ExitCode
from dlc_matrix.support.cancellation import Cancellation
from dlc_matrix.support.text import counted


def _spec(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    from dlc_matrix.cli.specs import print_spec

    print_spec(arguments.uri, as_json=arguments.json)
    return ExitCode.OK


def _init(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    from dlc_matrix.workflows.init import init

    asked = {"without-gpu": arguments.without_gpu, "substitutes": arguments.substitutes}
    print(*init(arguments.file, {key: value for key, value in asked.items() if value}, cancellation), sep="\n")
    print("next: `dlc-matrix doctor` checks this host, and `dlc-matrix run` runs the matrix")
    return ExitCode.OK


def _doctor(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    from dlc_matrix.host.network import Network
    from dlc_matrix.matrix.selection import Selection
    from dlc_matrix.workflows.doctor import examine, tolerated_by
    from dlc_matrix.workflows.project import Project

    tolerated = {}
    if arguments.file.exists() or arguments.file != Path("matrix.toml"):
        project = Project(arguments.file, cancellation)
        network = project.network().with_indexes(project.default_indexes)
        if not arguments.strict:
            tolerated = tolerated_by(list(map(project.overridden, project.combinations(Selection(everything=True)))))
    else:
        network = Network.of_this_machine(Path.cwd())
    findings = []
    for finding in examine(network, tolerated, cancellation):
        findings.append(finding)
        if not arguments.json:
            found, _, fix = finding.message.partition("; ")
            style = {"fault": "red", "warning": "yellow"}.get(finding.level, "")
            print_styled(f"{finding.level:11}{finding.check:15}{found}" + f"\n{'':26}fix: {fix}" * bool(fix), style)
    faults = sum(finding.level == "fault" for finding in findings)
    if arguments.json:
        print(json.dumps({"format": 1, "checks": list(map(dataclasses.asdict, findings))}, indent=2))
    else:
        print(f"\n{counted(faults, 'fault')}" + " would stop a run" * bool(faults))
    return ExitCode.NOT_RUN if faults else ExitCode.OK


def _clean(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    from dlc_matrix.workflows.clean import removable

    def warn(text: str) -> None:
        print(f"warning: {text}", file=sys.stderr)

    done, count = "would remove" if arguments.dry_run else "removed", 0
    for item in removable(leftovers_only=arguments.leftovers, warn=warn):
        cancellation.check()
        try:
            if not arguments.dry_run:
                item.remove()
        except OSError as error:  # which the engine's errors are too
            warn(f"kept {item.kind} {item.name}: {getattr(error, 'explanation', error)}")
        else:
            print(done, item.kind, item.name)
            count += 1
    print(done, counted(count, "item"))
    return ExitCode.OK


def _schema(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    from dlc_matrix.matrix.schema import matrix_schema

    print(json.dumps(matrix_schema(), indent=2))
    return ExitCode.OK


def _completion(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    from dlc_matrix.cli.completion import SCRIPTS

    print(SCRIPTS[arguments.shell], end="")
    return ExitCode.OK


STANDALONE: dict[str, Callable[[Namespace, Cancellation], ExitCode]] = {
    "spec": _spec,
    "init": _init,
    "doctor": _doctor,
    "clean": _clean,
    "schema": _schema,
    "completion": _completion,
}

"""The commands that need no matrix."""

import dataclasses
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from dlc_matrix.cli.tables import print_json, print_styled
from dlc_matrix.engines.errors import EngineError
from dlc_matrix.errors import ExitCode
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import pluralize


def _spec(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    from dlc_matrix.cli.specs import print_spec

    print_spec(arguments.uri, as_json=arguments.json)
    return ExitCode.OK


def _init(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    from dlc_matrix.workflows.init import init

    asked = {"without-gpu": arguments.without_gpu, "substitutes": arguments.substitutes}
    settings = {key: value for key, value in asked.items() if value}
    for line in init(arguments.file, settings, cancellation, github=arguments.github):
        print(line, flush=True)
    return ExitCode.OK


def _doctor(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    from dlc_matrix.host.network import Network
    from dlc_matrix.workflows.doctor import examine
    from dlc_matrix.workflows.host_needs import find_host_needs
    from dlc_matrix.workflows.project import Project

    project = None
    if arguments.file.exists() or arguments.file != Path("matrix.toml"):
        project = Project(arguments.file, cancellation)
        network = project.network().with_indexes(project.default_indexes)
    else:
        network = Network.from_environment(Path.cwd())
    findings = []
    for finding in examine(network, find_host_needs(project, arguments.runtime, strict=arguments.strict), cancellation):
        findings.append(finding)
        if not arguments.json:
            found, _, fix = finding.message.partition("; ")
            style = {"fault": "red", "warning": "yellow"}.get(finding.level, "")
            print_styled(f"{finding.level:11}{finding.check:15}{found}" + f"\n{'':26}fix: {fix}" * bool(fix), style)
    faults = sum(finding.level == "fault" for finding in findings)
    if arguments.json:
        print_json({"format": 1, "checks": list(map(dataclasses.asdict, findings))})
    else:
        print(f"\n{pluralize(faults, 'fault')}" + " would stop a run" * bool(faults))
    return ExitCode.NOT_RUN if faults else ExitCode.OK


def _clean(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    from dlc_matrix.workflows.clean import find_removable

    def warn(text: str) -> None:
        print(f"warning: {text}", file=sys.stderr)

    done, count = "would remove" if arguments.dry_run else "removed", 0
    for item in find_removable(leftovers_only=arguments.leftovers, warn=warn):
        cancellation.check()
        try:
            if not arguments.dry_run:
                item.remove()
        except EngineError as error:
            warn(f"kept {item.kind} {item.name}: {error.detail or error}")
        except OSError as error:
            warn(f"kept {item.kind} {item.name}: {error}")
        else:
            print(done, item.kind, item.name)
            count += 1
    print(done, pluralize(count, "item"))
    return ExitCode.OK


def _schema(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    from dlc_matrix.matrix.schema import build_schema

    print_json(build_schema())
    return ExitCode.OK


def _completion(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    from dlc_matrix.cli.completion import SCRIPTS

    print(SCRIPTS[arguments.shell], end="")
    return ExitCode.OK


def _report(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    from dlc_matrix.cli.verdicts import show_verdict
    from dlc_matrix.reports.directory import ReportDirectory
    from dlc_matrix.workflows.explain import load_baseline, make_rules_loader
    from dlc_matrix.workflows.report import ReportOptions, report
    from dlc_matrix.workflows.stale_reports import replacing_last_merge

    folder = ReportDirectory(arguments.out)
    with replacing_last_merge(folder, arguments.folders):
        baseline = load_baseline(arguments.baseline) if arguments.baseline else None
        explanation = report(
            arguments.folders, ReportOptions(folder, make_rules_loader(arguments.file), arguments.plan, baseline)
        )
    return show_verdict(explanation, arguments)


def _explain(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    from dlc_matrix.cli.verdicts import diagnosis_lines
    from dlc_matrix.reports.results_json import encode_diagnosis
    from dlc_matrix.workflows.explain import explain_log, make_rules_loader

    rules = make_rules_loader(arguments.file, arguments.rules)()
    found = explain_log(sys.stdin.buffer if arguments.log == "-" else Path(arguments.log), rules, cancellation)
    if arguments.json:
        print_json(encode_diagnosis(found))
    else:
        unknown = ["no rule knows this log; to add one, see docs/reference/diagnosis.md in dlc-matrix"]
        print(*(diagnosis_lines(found) if found else unknown), sep="\n")
    return ExitCode.OK


STANDALONE: dict[str, Callable[[Namespace, Cancellation], ExitCode]] = {
    "spec": _spec,
    "report": _report,
    "explain": _explain,
    "init": _init,
    "doctor": _doctor,
    "clean": _clean,
    "schema": _schema,
    "completion": _completion,
}

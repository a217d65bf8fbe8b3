"""`dlc-matrix verify` builds the cells' images and checks each against its spec."""

from argparse import ArgumentParser, Namespace

from dlc_matrix.cli import options
from dlc_matrix.cli.output import align_columns, print_cell_errors, print_styled
from dlc_matrix.cli.progress import show_progress
from dlc_matrix.errors import CellError, ExitCode
from dlc_matrix.images.image import Image
from dlc_matrix.runtimes.registry import choose_runtime
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import make_printable, pluralize
from dlc_matrix.workflows.build import build
from dlc_matrix.workflows.planning import plan_to_build, restrict_to_shard
from dlc_matrix.workflows.preflight import RuntimeSelector
from dlc_matrix.workflows.project import Project

_STYLES = {"substitute": "yellow", "DIFFERS": "red"}


def add_arguments(parser: ArgumentParser) -> None:
    options.add_cells_to_build(parser)
    options.add_cover(parser)
    options.add_shard(parser)
    options.add_container_runtime(parser, "verify")


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    project = Project(arguments.file, cancellation)
    request = options.read_plan_request(arguments)
    with show_progress() as progress:
        plan = restrict_to_shard(project, plan_to_build(project, request, progress), request)
        # Naming the runtime turns off its fallback, which builds no image to check.
        runtimes = RuntimeSelector(project, choose_runtime(arguments.runtime))
        outcomes = build(project, plan, runtimes, progress, verify=True)
    images = {cell_id: outcome for cell_id, outcome in outcomes.items() if not isinstance(outcome, CellError)}
    for cell_id, image in images.items():
        _print_checks(cell_id, image)
    differing = sum(not all(check.ok or image.is_forced(check) for check in image.checks) for image in images.values())
    exact = sum(not image.deviations for image in images.values())
    counts = {
        "to spec": exact,
        "to spec but for substitutes": len(images) - exact - differing,
        "not to spec": differing,
        "not checked": len(outcomes) - len(images),
    }
    code = print_cell_errors(outcomes)
    summary = ", ".join(f"{count} {label}" for label, count in counts.items() if count)
    print(f"{pluralize(len(outcomes), 'cell')}: {summary}")
    return ExitCode.FAILED if differing and code is not ExitCode.CANCELLED else code


def _print_checks(cell_id: str, image: Image) -> None:
    rows = [("substitute", one.kind, one.wanted, one.got) for one in image.substitutions if one.kind == "base"]
    for check in image.checks:
        if check.ok:
            verdict = "ok"
        elif image.is_forced(check):
            verdict = "substitute"
        else:
            verdict = "DIFFERS"
        rows.append((verdict, check.kind, check.wanted, make_printable(check.got)))
    header, *lines = align_columns([("", "check", "spec", "image"), *rows])
    print_styled(f"{cell_id}  {image.digest or image.tag}", "bold")
    print(f"  {header}")
    for row, line in zip(rows, lines, strict=True):
        print_styled(f"  {line}", _STYLES.get(row[0], ""))
    print()

"""`dlc-matrix support` finds the range of a package's releases on which the tests pass."""

import itertools
import shlex
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Collection, Iterator, Sequence

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import Version

from dlc_matrix.cli import options
from dlc_matrix.cli.output import print_json
from dlc_matrix.cli.progress import show_progress
from dlc_matrix.errors import ExitCode
from dlc_matrix.projects.editing import RequirementEditor
from dlc_matrix.results.model import Status
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import join_names, make_printable, pluralize
from dlc_matrix.workflows.planning import plan_to_build
from dlc_matrix.workflows.project import Project
from dlc_matrix.workflows.support import SKIPPED, Support, SupportRequest, SupportSearch, choose_start, open_editor
from dlc_matrix.workflows.trials import TrialOptions

_DEFAULT_CHECKS = 4
_MAX_REASON_LENGTH = 200


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("package", type=_parse_package, metavar="PACKAGE", help="the package's name on the index")
    options.add_json(parser)
    options.add_cells_to_build(parser)
    options.add_runtime(parser, "support")
    options.add_out(parser)
    parser.add_argument("--write", action="store_true", help="put the specifier into pyproject.toml")
    parser.add_argument(
        "--within",
        type=_parse_specifier,
        default=SpecifierSet(),
        metavar="SPECIFIER",
        help="search only these releases, such as '>=4.40' (default: all, whatever the project's bounds)",
    )
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument(
        "--checks",
        type=options.parse_whole_number,
        metavar="N",
        help=f"how many more releases to run inside the range (default: {_DEFAULT_CHECKS})",
    )
    depth.add_argument("--every-release", action="store_true", help="run every release, so that none is assumed")
    parser.add_argument(
        "--allow-skips", action="store_true", help="accept a release that skips tests which pass on another"
    )


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    project, package = Project(arguments.file, cancellation), arguments.package
    checks = _DEFAULT_CHECKS if arguments.checks is None and not arguments.every_release else arguments.checks
    request = SupportRequest(package, arguments.within, checks, arguments.allow_skips, arguments.strict)
    with show_progress() as progress:
        plan = plan_to_build(project, options.read_plan_request(arguments), progress)
        start = choose_start(plan, package, arguments.out, progress)
        if arguments.write:
            open_editor(project, start, package).render(">=0")  # Refuse now, and not after all the runs.
        trial_options = TrialOptions(arguments.out, arguments.pytest_args, arguments.runtime, plan.replacements)
        support = SupportSearch(project, plan, start, request, trial_options, progress).run()
    if arguments.json:
        print_json(_encode_support(support, arguments))
    else:
        print(make_printable("\n".join(_format_support(support, arguments)).lstrip("\n")))
    if support.specifier is None:
        print(f"error: {_describe_problem(support)}", file=sys.stderr)
        return ExitCode.FAILED
    if arguments.write:
        lines = _write_specifier(open_editor(project, start, package), support.specifier)
        print(make_printable("\n".join(lines)), file=sys.stderr if arguments.json else sys.stdout)
    return ExitCode.OK


def _parse_package(text: str) -> str:
    try:
        name = canonicalize_name(text, validate=True)
    except InvalidName:
        raise ArgumentTypeError("expected only a package's name; a range goes after --within") from None
    return "torch" if name == "pytorch" else name


def _parse_specifier(text: str) -> SpecifierSet:
    try:
        return SpecifierSet(text)
    except InvalidSpecifier:
        raise ArgumentTypeError(f"expected a specifier such as '>=4.40,<5', found \"{text}\"") from None


def _describe_problem(support: Support) -> str:
    if not support.tested:
        return f"no release of {support.package} can be tested in {support.cell}; choose another cell"
    return (
        f"no release of {support.package} passed in {pluralize(support.runs, 'run')}; fix the tests, "
        "choose some after --, or narrow the search with --within"
    )


def _format_support(support: Support, arguments: Namespace) -> Iterator[str]:
    if support.specifier:
        yield support.package + support.specifier
        ends = f" from {support.supported[0]} to {support.supported[-1]}" if len(support.supported) > 1 else ""
        passed = len(support.supported) - len(support.assumed)
        yield f"{pluralize(len(support.supported), 'release')}{ends}, of which {passed} ran and passed"
    if support.tested:
        yield from ("", f"Run in {support.cell}:")
        width = max(len(str(release.version)) for release in support.tested)
        for release in support.tested:
            reason = release.reason[:_MAX_REASON_LENGTH]
            yield f"    {release.version!s:{width}}  {release.status:12}  {reason}".rstrip()
    if support.assumed:
        yield from ("", "Not run, and assumed to pass because the nearest releases on both sides did:")
        yield f"    {_format_spans(support.assumed, support.published)}"
    if support.untestable:
        yield from ("", "Cannot be tested in this cell, and so not supported:")
        for reason in dict.fromkeys(support.untestable.values()):
            releases = [release for release, its_reason in support.untestable.items() if its_reason == reason]
            yield f"    {_format_spans(releases, support.published)}: {reason[:_MAX_REASON_LENGTH]}"
    yield ""
    yield from _list_caveats(support, arguments)
    if support.tested:
        yield f"{pluralize(support.runs, 'run')}; the reports are in {support.tested[0].reports.parent}"


def _list_caveats(support: Support, arguments: Namespace) -> Iterator[str]:
    if arguments.within:
        yield f"Only the releases in {arguments.within} were searched."
        yield from _describe_untested_ends(support, arguments.within)
    if arguments.pytest_args:
        yield f"The result holds only for the tests that run with {shlex.join(arguments.pytest_args)}."
    if support.replacements:
        yield f"The cell ran with {join_names(f'--with {text}' for text in support.replacements)}."
    if support.deviations:
        yield f"The passes are partial, because the cell ran with deviations: {join_names(support.deviations)}."
    if any(release.status == Status.BUILD_FAILED for release in support.tested):
        yield "A release that did not build was not tested. It may pass in another cell, as with an older Python."
    if any(release.status == SKIPPED for release in support.tested):
        yield "If the tests skip on purpose, --allow-skips accepts those releases."


def _describe_untested_ends(support: Support, within: SpecifierSet) -> Iterator[str]:
    """Say which bounds of the specifier come from --within, and not from a release that failed."""
    if not support.supported:
        return
    older = [release for release in support.published if release < support.supported[0]]
    newer = [release for release in support.published if release > support.supported[-1]]
    for bound, neighbours in (("lower", older[-1:]), ("upper", newer[:1])):
        if neighbours and neighbours[0] not in within:
            yield f"The {bound} bound is only where the search ends: {neighbours[0]} was not run, and may pass too."


def _format_spans(releases: Collection[Version], published: Sequence[Version]) -> str:
    """Return, for example, "1.0, 1.2 to 1.5". A span includes every published release between its ends."""
    spans = (list(span) for inside, span in itertools.groupby(published, set(releases).__contains__) if inside)
    return ", ".join(f"{span[0]} to {span[-1]}" if len(span) > 2 else ", ".join(map(str, span)) for span in spans)


def _write_specifier(editor: RequirementEditor, specifier: str) -> Iterator[str]:
    edits = editor.write(specifier)
    yield f"Changed {editor.path}:" if edits else f"{editor.path} already has this specifier."
    yield from (f"    {edit.table}: {edit.before} -> {edit.after}" for edit in edits)
    if editor.kept:
        yield "These requirements have bounds of their own, and were not changed:"
        yield from (f"    {entry.table}: {entry.text}" for entry in editor.kept)
    if edits:
        yield "Run `dlc-matrix lock` to update the matrix's lock."


def _encode_support(support: Support, arguments: Namespace) -> dict[str, object]:
    return {
        "format": 1,
        "package": support.package,
        "specifier": support.specifier,
        "oldest": str(support.supported[0]) if support.supported else None,
        "newest": str(support.supported[-1]) if support.supported else None,
        "tested": [
            {"version": str(one.version), "status": one.status, "reason": one.reason, "reports": str(one.reports)}
            for one in support.tested
        ],
        "assumed": list(map(str, support.assumed)),
        "untestable": [{"version": str(release), "reason": reason} for release, reason in support.untestable.items()],
        "cell": support.cell,
        "runs": support.runs,
        "deviations": support.deviations,
        "caveats": list(_list_caveats(support, arguments)),
        "problem": None if support.specifier else _describe_problem(support),
    }

"""`dlc-matrix api` finds the releases of a package that have a symbol, or everything that the project uses."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.version import Version

from dlc_matrix.cli import options
from dlc_matrix.cli.output import align_columns, print_json
from dlc_matrix.cli.progress import show_progress
from dlc_matrix.errors import ExitCode, UsageError
from dlc_matrix.symbols.history import History, Span
from dlc_matrix.symbols.model import State, Symbol
from dlc_matrix.symbols.ranges import Range, UsageReport, UsedSymbol
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import join_names, make_printable, pluralize
from dlc_matrix.workflows.symbols import ScanRequest, find_history, list_releases, scan_project

API_FORMAT = 1
_MAX_ROWS = 10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("package", metavar="PACKAGE", help="the name that pip takes")
    parser.add_argument(
        "symbol",
        nargs="?",
        metavar="SYMBOL",
        help="transformers.AdamW, or 'transformers.Trainer(tokenizer=)' (default: all that the project uses)",
    )
    parser.add_argument(
        "-f", "--file", type=Path, help="the matrix whose indexes and directory are used (default: matrix.toml, if any)"
    )
    parser.add_argument(
        "--path", type=Path, action="append", default=[], help="scan only this file or directory; may be repeated"
    )
    parser.add_argument("--every-release", action="store_true", help="read every release; slower, but skips none")
    options.add_json(parser)


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    symbol = None if arguments.symbol is None else Symbol.parse(arguments.symbol)
    if symbol and arguments.path:
        raise UsageError("--path chooses the files to scan for symbols, so it cannot go with a SYMBOL")
    if arguments.file and not arguments.file.is_file():
        raise UsageError(f"there is no matrix {arguments.file}; check the path, or leave out --file")
    matrix_file = arguments.file or options.DEFAULT_MATRIX
    with show_progress() as progress:
        releases = list_releases(arguments.package, matrix_file, cancellation)
        if symbol:
            history = find_history(releases, symbol, progress, every_release=arguments.every_release)
            document, lines = _encode_history(releases.name, history), _format_history(releases.name, history)
        else:
            root = matrix_file.absolute().parent.resolve()
            report = scan_project(releases, ScanRequest(root, tuple(arguments.path), arguments.every_release), progress)
            document, lines = _encode_usage(releases.name, report), _format_usage(releases.name, report)
    if arguments.json:
        print_json(document)
    else:
        print(make_printable("\n".join(lines)))
    return ExitCode.OK


def _encode_history(package: str, history: History) -> dict[str, object]:
    return {
        "format": API_FORMAT,
        "package": package,
        **_encode_answer(history),
        "notes": list(_list_notes(history)),
        "releases": history.total,
        "releases_read": history.read,
    }


def _encode_answer(history: History) -> dict[str, object]:
    undecided = [span for span in history.spans if span.state is State.UNKNOWN]
    return {
        "symbol": str(history.symbol),
        "present": list(map(_encode_ends, history.present)),
        "added_in": _encode_version(history.added_in),
        "removed_in": _encode_version(history.removed_in),
        "unknown": history.unknown,
        "undecided": [{**_encode_ends(span), "reason": span.reason} for span in undecided],
    }


def _encode_ends(span: Span | Range) -> dict[str, str]:
    return {"first": str(span.first), "last": str(span.last)}


def _encode_version(version: Version | None) -> str | None:
    return None if version is None else str(version)


def _format_history(package: str, history: History) -> Iterator[str]:
    yield f"{history.symbol} {_describe_latest_change(package, history)}"
    rows = [(span.state, str(span), span.reason if span.state is State.UNKNOWN else "") for span in history.spans]
    yield from (f"    {line}" for line in align_columns(rows))
    yield from (f"note: {note}" for note in _list_notes(history))
    yield f"read {history.read} of {pluralize(history.total, 'release')}"


def _describe_latest_change(package: str, history: History) -> str:
    if history.removed_in:
        return f"was removed in {package} {history.removed_in}"
    if history.unknown:
        return f"is unknown: {history.unknown}"
    if history.added_in:
        was_removed = len(history.present) > 1
        return f"{'came back' if was_removed else 'was added'} in {package} {history.added_in}"
    return f"is in {'every' if history.present else 'no'} release of {package}"


def _list_notes(history: History) -> Iterator[str]:
    for span in history.spans:
        if span.state is State.ABSENT and span.reason:
            yield f"{span} may have names that the source does not show, because {span.reason}"
    if history.passed_over:
        yield f"passed over {join_names(map(str, history.passed_over))}: no wheel, and no answer in the source archive"


def _encode_usage(package: str, report: UsageReport) -> dict[str, object]:
    def encode(symbols: Sequence[UsedSymbol]) -> list[dict[str, object]]:
        return [{**_encode_answer(one.history), "used_at": list(one.locations)} for one in symbols]

    newest = report.ranges[-1] if report.ranges else None
    return {
        "format": API_FORMAT,
        "package": package,
        "specifier": newest.specifier if newest else None,
        "oldest": str(newest.first) if newest else None,
        "newest": str(newest.last) if newest else None,
        "present": list(map(_encode_ends, report.ranges)),
        "lower_bound": encode(newest.missing_before if newest else ()),
        "upper_bound": encode(newest.missing_after if newest else ()),
        "conflict": encode(report.conflict),
        "not_found": encode(report.not_found),
        "unknown": encode(report.undecided),
        "guarded": [{"symbol": str(use.symbol), "used_at": [use.location]} for use in report.guarded],
        "symbols": encode(report.used),
    }


def _format_usage(package: str, report: UsageReport) -> Iterator[str]:
    if not report.used:
        yield f"the project uses nothing from {package}{' without a guard' if report.guarded else ''}"
    elif report.ranges:
        newest = report.ranges[-1]
        yield f"{package}{newest.specifier}"
        yield f"{newest.first} to {newest.last} lack nothing that the project is known to use"
        yield from _format_symbols(f"{newest.before} lacks", newest.missing_before)
        yield from _format_symbols(f"{newest.after} lacks", newest.missing_after)
        if older := [one.specifier for one in report.ranges[:-1]]:
            yield from ("", f"older ranges that also have everything: {join_names(older)}")
    else:
        yield f"no release of {package} has everything that the project uses"
        yield from _format_symbols("these are never together", report.conflict)
    yield from _format_symbols("left out, because no release has them", report.not_found)
    yield from _format_symbols("not known for every release in the range", report.undecided)
    if report.used or report.guarded:
        guarded = f", and left out {len(report.guarded)} behind a version check or a try" if report.guarded else ""
        yield from ("", f"checked {pluralize(len(report.used), 'symbol')}{guarded}; no test was run")


def _format_symbols(heading: str, symbols: Sequence[UsedSymbol]) -> Iterator[str]:
    if not symbols:
        return
    yield from ("", f"{heading}:")
    rows = [(str(one.history.symbol), one.locations[0], _describe_spans(one.history)) for one in symbols[:_MAX_ROWS]]
    yield from (f"    {line}" for line in align_columns(rows))
    if len(symbols) > _MAX_ROWS:
        yield f"    and {len(symbols) - _MAX_ROWS} more, which --json lists"


def _describe_spans(history: History) -> str:
    if history.present:
        return f"in {join_names(map(str, history.present))}"
    return next((span.reason for span in reversed(history.spans) if span.state is State.UNKNOWN), "")

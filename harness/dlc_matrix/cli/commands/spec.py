"""`dlc-matrix spec` shows what a DLC's URI means, and what a rebuild of it installs."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping

from dlc_matrix.catalog.specs import (
    build_dlc_environment,
    build_dlc_labels,
    explain_unsupported_dlc,
    find_released_images,
    load_spec,
)
from dlc_matrix.catalog.uris import InvalidDlcError, parse_uri
from dlc_matrix.cli import options
from dlc_matrix.cli.output import align_columns, print_json, print_styled
from dlc_matrix.errors import ExitCode, UsageError
from dlc_matrix.util.concurrency import Cancellation

# These are also the keys that --json prints.
_URI_FIELDS = (
    "account",
    "region",
    "repository",
    "framework",
    "framework_version",
    "transformers",
    "device",
    "python",
    "cuda",
    "os",
)


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("uri", metavar="URI", help="a DLC's URI, or its repository:tag")


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    try:
        if "*" in arguments.uri and not arguments.json:
            print(*find_released_images(arguments.uri), sep="\n")
            return ExitCode.OK
        uri = parse_uri(arguments.uri)
    except InvalidDlcError as error:
        raise UsageError(str(error)) from None
    fields = {key: getattr(uri, key) for key in _URI_FIELDS}
    if arguments.json:
        print_json(fields)
        return ExitCode.OK
    _print_section("The URI says", {**fields, "platform": uri.platform, "built": uri.day, "digest": uri.digest})
    if reason := explain_unsupported_dlc(uri):
        print(f'\nIt cannot be rebuilt: {reason}. To run in the image itself, use image = "…".')
    else:
        _print_rebuild(arguments.uri, uri.package)
    return ExitCode.OK


def _print_rebuild(uri: str, package: str | None) -> None:
    spec = load_spec(uri)
    if spec.catalogued:
        _print_section(f"\nThe catalogue's {spec.name} installs", {**spec.installed, "the rest as of": spec.as_of})
    else:
        date = spec.as_of or "today"
        print("\nThe catalogue has no pinned packages for this image.")
        print(f"A rebuild installs the versions above, and resolves all other packages as of {date}.")
    if spec.job == "inference":
        print(f"It is an inference image. A rebuild has the {package} package and no model server.")
    if others := {name: pin for name, pin in spec.pins.items() if name not in spec.installed}:
        _print_section("\nPins for packages that the matrix asks for", others)
    _print_section("\nEnvironment", build_dlc_environment(spec))
    _print_section("\nLabels", build_dlc_labels(spec))


def _print_section(title: str, values: Mapping[str, str | None]) -> None:
    print_styled(title, "bold")
    for line in align_columns([(key, value) for key, value in values.items() if value]):
        print(f"  {line}")

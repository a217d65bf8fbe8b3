"""What `spec` and `verify` print."""

import json
from collections.abc import Mapping

from dlc_matrix.catalog.specs import (
    build_dlc_environment,
    build_dlc_labels,
    explain_unsupported_dlc,
    find_released_images,
    load_spec,
)
from dlc_matrix.catalog.uris import InvalidDlcError, parse_uri
from dlc_matrix.cli.tables import aligned, print_styled
from dlc_matrix.errors import UsageError
from dlc_matrix.images.image import Image
from dlc_matrix.reports.text import make_printable

_KEYS = ("account", "region", "repository", "framework", "framework_version", "transformers", "device", "python")


def print_spec(text: str, *, as_json: bool) -> None:
    try:
        if "*" in text and not as_json:
            print(*find_released_images(text), sep="\n")
            return
        uri = parse_uri(text)
    except InvalidDlcError as error:
        raise UsageError(str(error)) from None
    said = {key: getattr(uri, key) for key in (*_KEYS, "cuda", "os")}
    if as_json:
        print(json.dumps(said, indent=2))
        return
    _section("The URI says", {**said, "platform": uri.platform, "built": uri.day, "digest": uri.digest})
    if reason := explain_unsupported_dlc(uri):
        print(f'\nIt cannot be rebuilt: {reason}. To run in the image itself, use image = "…".')
        return
    spec = load_spec(text)
    if spec.catalogued:
        _section(f"\nThe catalogue's {spec.name} installs", {**spec.installed, "the rest as of": spec.as_of})
    else:
        print(f"\nThe catalogue has no pins for it. A rebuild has these, and the rest as of {spec.as_of or 'now'}.")
    if spec.job == "inference":
        print(f"It is an inference image. A rebuild has the {uri.package} package and no model server.")
    if others := {name: pin for name, pin in spec.pins.items() if name not in spec.installed}:
        _section("\nPins for packages that the matrix asks for", others)
    _section("\nEnvironment", build_dlc_environment(spec))
    _section("\nLabels", build_dlc_labels(spec))


def print_checks(cell_id: str, image: Image) -> None:
    def verdict(ok: bool, forced: bool) -> str:
        return "ok" if ok else "substitute" if forced else "DIFFERS"

    rows = [("substitute", d.kind, d.wanted, d.got) for d in image.substitutions if d.kind == "base"]
    rows += [(verdict(c.ok, image.is_forced(c)), c.kind, c.wanted, make_printable(c.got)) for c in image.checks]
    head, *lines = aligned([("", "check", "spec", "image"), *rows])
    print_styled(f"{cell_id}  {image.digest or image.tag}", "bold")
    print(f"  {head}")
    for row, line in zip(rows, lines, strict=True):
        print_styled(f"  {line}", {"substitute": "yellow", "DIFFERS": "red"}.get(row[0], ""))
    print()


def _section(title: str, values: Mapping[str, str | None]) -> None:
    print_styled(title, "bold")
    for line in aligned([(key, value) for key, value in values.items() if value]):
        print(f"  {line}")

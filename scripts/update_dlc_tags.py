"""Lists AWS's own PyTorch and TensorFlow images, from a clone of aws/deep-learning-containers.

AWS's current list leaves out the images that it no longer supports, so the history of its lists is read too.
"""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from dlc_matrix.catalog.frameworks import list_candidates
from dlc_matrix.catalog.specs import explain_unsupported_dlc
from dlc_matrix.catalog.tables import split_version, truncate_to_minor
from dlc_matrix.catalog.uris import InvalidDlcError, Uri, parse_uri

REPOSITORY = r"(?:pytorch|tensorflow)(?:-training|-inference)?(?:-arm64|-graviton)?"


def history(clone: Path, path: str) -> str:
    """Return the changes to a path on the branches that AWS publishes from."""
    branches = ["--ignore-missing", "main", "master", "origin/main", "origin/master"]
    command = ["git", "-C", str(clone), "log", "--patch", "--format=", "--no-renames", *branches, "--", path]
    return subprocess.check_output(command, encoding="utf-8", errors="replace")


def listed_names(clone: Path) -> Iterator[str]:
    # Until February 2026 there was one page of addresses. Since then each image has a file in its repository's folder.
    yield from re.findall(rf"amazonaws\.com/({REPOSITORY}:[\w.-]+)", history(clone, "available_images.md"))
    for change in history(clone, "docs/src/data").split("diff --git "):
        if folder := re.match(rf"a/docs/src/data/({REPOSITORY})/", change):
            yield from (f"{folder[1]}:{tag}" for tag in re.findall(r'(?m)^\+\s*- "?(\d[\w.-]+)', change))


def is_usable(uri: Uri) -> bool:
    """Whether this is an image's full tag, and the image can be rebuilt from a release on PyPI."""
    version = str(uri.framework_version)
    full = version.count(".") == 2 and uri.os and (uri.cuda or uri.device == "cpu")
    # "e3" is the earlier name of "ec2".
    alias = uri.release or uri.day or uri.platform == "e3" or "example" in str(uri.tag)
    return bool(
        full and not alias and not explain_unsupported_dlc(uri) and list_candidates(str(uri.package), f"=={version}")
    )


def tags_table(clone: Path) -> list[dict[str, str]]:
    """Return the newest patch release of each series, for each device and platform."""
    variants: dict[tuple[object, ...], list[Uri]] = {}
    for name in set(listed_names(clone)):
        try:
            uri = parse_uri(name)
        except InvalidDlcError:
            continue
        if is_usable(uri):
            series = split_version(truncate_to_minor(str(uri.framework_version)))
            variants.setdefault((uri.repository, series, uri.cuda is not None, uri.platform or ""), []).append(uri)
    if not variants:
        raise SystemExit(f"{clone} lists no images; give a full clone of aws/deep-learning-containers")
    table = []
    for _, uris in sorted(variants.items()):
        newest = max((str(uri.framework_version) for uri in uris), key=split_version)
        tags = sorted(str(uri.tag) for uri in uris if uri.framework_version == newest)
        table += [{"repository": uris[0].repository, "tag": tag} for tag in tags]
    return table

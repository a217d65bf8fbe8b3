"""The checks of `doctor` for Apptainer, and what `clean` removes of its images."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from dlc_matrix.errors import HostError
from dlc_matrix.host.locks import find_live_runs, temporary_prefix
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.runtimes.apptainer import program
from dlc_matrix.runtimes.apptainer.images import CONVERTED, ImageConverter, get_own_directory, list_held
from dlc_matrix.runtimes.base import Answer, Removable
from dlc_matrix.runtimes.launching import remove_tree
from dlc_matrix.util.text import first_line, join_names


def check_apptainer() -> Answer:
    try:
        program.require_apptainer()
        finished = program.ask("--version")
    except HostError as error:
        return "fault", error.message
    if finished.returncode:
        return "fault", f"apptainer does not run ({first_line(finished.stderr)}); install it again"
    found = finished.stdout.strip().replace("apptainer version", "Apptainer")
    if not program.is_setuid() and (refusal := _find_namespace_refusal()):
        return "fault", f"{found} cannot start a container ({refusal}); ask for user namespaces, or apptainer-suid"
    if not program.may_mount_files():
        return "warning", f"{found} cannot mount a file, so each image becomes a directory; ask for access to /dev/fuse"
    return "ok", found


def _find_namespace_refusal() -> str:
    """Apptainer reports this only once it has an image. Its own AppArmor profile may allow what `unshare` may not."""
    restricted = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
    if restricted.exists() and Path("/etc/apparmor.d/apptainer").exists():
        return ""
    try:
        finished = subprocess.run(["unshare", "--map-root-user", "true"], capture_output=True, text=True, check=False)
    except OSError:
        return ""
    return finished.stderr.strip() if finished.returncode else ""


def check_image_source(converter: ImageConverter, cells: Sequence[Cell]) -> Answer:
    if converter.has_engine():
        return "ok", "the container engine builds them"
    registries = {cell.settings.registry for cell in cells}
    if cells and None not in registries:
        return "ok", f"they are pulled from {join_names(sorted(map(str, registries)))}"
    fix = "set registry, and run `dlc-matrix build` on a machine with Docker"
    return "fault", f"there is no container engine and no registry to get them from; {fix}"


def find_unfinished_images(directory: Path) -> Iterator[Removable]:
    for path in directory.glob(f"{temporary_prefix()}*-*"):
        if path.name.split("-")[3] not in find_live_runs():
            yield Removable("folder", str(path), partial(remove_tree, path))


def find_unused_images(directory: Path) -> Iterator[Removable]:
    users = [path for path in directory.iterdir() if re.fullmatch(r"dlc-matrix-\d+", path.name)]
    if any(path != get_own_directory(directory) for path in users):
        return  # other users submit jobs from this directory, and theirs cannot be seen
    for path in sorted(directory.iterdir()):
        is_own = CONVERTED.fullmatch(path.name) and path.lstat().st_uid == os.getuid()
        is_free = is_own and path not in list_held(directory)
        if is_free and not any(str(path) in used for used in find_live_runs().values()):
            yield Removable("image", str(path), partial(_remove_image, path))


def _remove_image(path: Path) -> None:
    if path.is_dir():  # renamed first, because a directory under its own name is taken to be complete
        remove_tree(path.rename(path.with_name(f"{temporary_prefix()}removed-{path.name}")))
    else:
        path.unlink()

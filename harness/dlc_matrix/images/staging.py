"""Installs a layer's wheels on the host, as packages.Dockerfile does in the image. None of their code runs."""

import base64
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dlc_matrix.errors import BuildError
from dlc_matrix.host.network import Network, without_logins
from dlc_matrix.images.context import index_variables
from dlc_matrix.images.failures import failure_of
from dlc_matrix.images.layers import Layer
from dlc_matrix.locking.conda import PREFIX
from dlc_matrix.locking.model import Target
from dlc_matrix.locking.uv import find_uv, get_uv_platform
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.processes import run_process

_SITE = "lib/python3*/site-packages"
_UNCOMPILED = re.compile(r"(.*/)?tests|(.*/)?transformers/models/(?!auto).*")
# uv writes the second form for a path that is long or has a space.
_SHEBANG = re.compile(rb"\A#!(/bin/sh\n'''exec' .*\n' '''|\S+)")


def install_wheels(
    layer: Layer, target: Target, python: Path, root: Path, network: Network, cancellation: Cancellation
) -> None:
    """`root` stands for the image's /, and its parent is for scratch."""
    prefix, cache, requirements = _prefix(root), root.with_name("cache"), root.with_name("requirements.txt")
    requirements.write_text(layer.files["requirements.txt"], encoding="utf-8")
    command = [find_uv(), "pip", "install", "--no-config", "--no-deps", "--no-build", "--require-hashes"]
    command += [f"--python={python}", f"--python-platform={get_uv_platform(target)}", f"--prefix={prefix}"]
    command += [f"--cache-dir={cache}", "--color=never", "--index-strategy=unsafe-best-match", "-r", requirements.name]
    environment = {**network.host_environment(), **index_variables(layer, network)}
    finished = run_process(command, cancellation, env=environment, cwd=root.parent)
    if finished.code:
        raise failure_of(layer, without_logins(finished.output))
    shutil.rmtree(cache, ignore_errors=True)
    (prefix / ".lock").unlink(missing_ok=True)
    _require_no_clash(prefix, python.parents[1])
    _relocate_scripts(prefix, python)


def compile_bytecode(python: Path, root: Path, cancellation: Cancellation) -> None:
    """By relative paths, so that none of this machine's is stored. Python puts them right as it imports."""
    site = next(_prefix(root).glob(_SITE), root)  # a layer may be empty
    sources, workers = list(_sources(site)), min(8, os.cpu_count() or 1)

    def compile_share(number: int) -> None:
        listing = root.with_name(f"sources-{number}.txt")
        listing.write_bytes(b"".join(os.fsencode(source) + b"\n" for source in sources[number::workers]))
        # Its status says nothing: packages hold files that are not meant to compile.
        command = [str(python), "-I", "-m", "compileall", "-qq", "-i", str(listing)]
        run_process(command, cancellation, env={"LC_ALL": "C.UTF-8"}, cwd=site)

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(compile_share, range(min(workers, len(sources)))))


def _prefix(root: Path) -> Path:
    return root / PREFIX.lstrip("/")


def _sources(site: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(site):
        inside = os.path.relpath(folder, site)
        folders[:] = [name for name in folders if not _UNCOMPILED.fullmatch(f"{inside}/{name}")]
        yield from (f"{inside}/{name}" for name in files if name.endswith(".py"))


def _require_no_clash(prefix: Path, python_home: Path) -> None:
    """A layer only adds files, where uv in the image would also remove some, or follow a link."""

    def distributions(top: Path) -> set[str]:
        return {path.name.partition("-")[0].lower() for path in top.glob(f"{_SITE}/*-info")}

    clashes = distributions(prefix) & distributions(python_home)
    for folder, folders, _ in os.walk(prefix):
        inside = Path(folder).relative_to(prefix)
        folders[:] = [name for name in folders if name != "site-packages"]
        # uv puts a wheel's C headers under include/site only with a prefix.
        if (python_home / inside).is_symlink() or inside == Path("include/site"):
            clashes.add(str(inside))
    if clashes:
        raise BuildError("build-failed", f"{', '.join(sorted(clashes))} can only be installed in the image")


def _relocate_scripts(prefix: Path, python: Path) -> None:
    changes = {}
    for script in filter(Path.is_file, prefix.glob("bin/*")):
        before = script.read_bytes()
        if (found := _SHEBANG.match(before)) and (found[1].startswith(b"/bin/sh\n") or bytes(python) in found[1]):
            after = f"#!{PREFIX}/bin/python".encode() + before[found.end() :]
            script.write_bytes(after)
            changes[_recorded(before)] = _recorded(after)
    for record in prefix.glob(f"{_SITE}/*.dist-info/RECORD"):
        record.write_bytes(re.sub(rb"sha256=.+,\d+", lambda old: changes.get(old[0], old[0]), record.read_bytes()))


def _recorded(content: bytes) -> bytes:
    return b"sha256=%b,%d" % (base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"="), len(content))

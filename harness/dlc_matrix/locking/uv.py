"""Runs uv's resolver."""

import re
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import tomli_w
from packaging.requirements import Requirement
from uv import find_uv_bin

from dlc_matrix.errors import BuildProblem, HostProblem
from dlc_matrix.host.network import REFUSED, UNREACHABLE, Network, without_logins
from dlc_matrix.locking.model import SOURCE, Inputs, Pin, Pins
from dlc_matrix.locking.wheels import usable_files, uv_platform, wheel_label
from dlc_matrix.support.cancellation import Cancellation
from dlc_matrix.support.once import Once
from dlc_matrix.support.processes import run_process

# Compiled against one build of torch, so they come from the same index.
TORCH_FAMILY = frozenset({"torch", "torchvision", "torchaudio"})
# The harness needs these to be recent, whatever `as-of` says.
_UNDATED = ("pytest", "pytest-xdist", "pluggy", "execnet", "iniconfig")
_PROJECT = "the-cell"
# Looked for by one thread: the search starts sysconfig, which is not thread-safe before Python 3.12.
_BINARY: Once[str] = Once()


class Unsatisfiable(Exception):
    """No set of releases meets the requirements. The message is uv's reasoning, without addresses."""


def uv_binary() -> str:
    return _BINARY.get(None, find_uv_bin)


def resolve(inputs: Inputs, network: Network, cancellation: Cancellation, preferred: Mapping[str, str]) -> Pins:
    """Pin everything that `inputs` needs, keeping the `preferred` versions wherever they still fit."""
    pins = _compile(inputs, network, cancellation, preferred, extra=())
    # uv takes a package from a named index only where it is asked for directly.
    strays = tuple(pin.name for pin in pins if inputs.index and pin.name in TORCH_FAMILY and not pin.index)
    return _compile(inputs, network, cancellation, preferred, extra=strays) if strays else pins


def _compile(
    inputs: Inputs,
    network: Network,
    cancellation: Cancellation,
    preferred: Mapping[str, str],
    extra: tuple[str, ...],
) -> Pins:
    requirements = [Requirement(text) for text in (*inputs.requires, *extra)]
    from_own_index = {r.name for r in requirements} & TORCH_FAMILY if inputs.index else set()
    project: dict[str, Any] = {
        "project": {"name": _PROJECT, "version": "0", "dependencies": [str(r) for r in requirements]}
    }
    if inputs.index:
        index = {"name": "own", "url": network.address_of(inputs.index), "explicit": True}
        project["tool"] = {"uv": {"index": [index], "sources": {name: {"index": "own"} for name in from_own_index}}}
    earlier = [{"name": name, "version": version} for name, version in preferred.items()]
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
        folder = Path(scratch)
        (folder / "pyproject.toml").write_text(tomli_w.dumps(project))
        (folder / "without.txt").write_text("\n".join(inputs.without))
        output = folder / "pylock.toml"
        output.write_text(tomli_w.dumps({"lock-version": "1.0", "created-by": "uv", "packages": earlier}))
        finished = run_process(_command(inputs, requirements), cancellation, env=network.host_environment(), cwd=folder)
        if finished.code:
            raise _failure(finished.output.replace(scratch, "."))
        packages = tomllib.loads(output.read_text()).get("packages", ())
    return tuple(_pin(entry, inputs, own=entry["name"] in from_own_index) for entry in packages)


def _command(inputs: Inputs, requirements: list[Requirement]) -> list[str]:
    command = [uv_binary(), "pip", "compile", "pyproject.toml", "--output-file", "pylock.toml"]
    command += ["--no-config", "--color", "never", "--python", sys.executable, "--no-python-downloads"]
    command += ["--python-version", inputs.target.python, "--python-platform", uv_platform(inputs.target)]
    if inputs.without:
        command += ["--excludes", "without.txt"]
    # PyTorch's indexes have no upload times.
    undated = TORCH_FAMILY if inputs.index else ()
    return command + as_of_options(inputs.target.as_of, map(str, requirements), undated)


def as_of_options(day: str | None, requirements: Iterable[str], undated: Iterable[str] = ()) -> list[str]:
    if day is None:
        return []
    exact = [r.name for r in map(Requirement, requirements) if re.fullmatch(r"==[^*,]+", str(r.specifier))]
    spared = (f"--exclude-newer-package={name}=false" for name in sorted({*_UNDATED, *exact, *undated}))
    return ["--exclude-newer", f"{day}T23:59:59Z", *spared]


def _pin(entry: dict[str, Any], inputs: Inputs, *, own: bool) -> Pin:
    name, version = entry["name"], entry.get("version", "")
    files = {wheel_label(_filename(wheel)): wheel["hashes"].get("sha256") for wheel in entry.get("wheels", ())}
    if "sdist" in entry:
        files[SOURCE] = entry["sdist"]["hashes"].get("sha256")
    usable = usable_files({label: sha for label, sha in files.items() if sha}, inputs.target)
    if not usable:
        raise BuildProblem(
            "no-hash",
            f"{name} {version} cannot be locked: it comes without a SHA-256; serve it from a package index",
        )
    return Pin(name, version, inputs.index if own else None, usable)


def _filename(file: dict[str, str]) -> str:
    return file.get("name") or unquote(urlsplit(file.get("url") or file["path"]).path).rpartition("/")[2]


def _failure(output: str) -> Exception:
    if undated := re.search(r"(\S+) is missing an upload date", output):
        return HostProblem(
            "no-index",
            f"as-of needs upload times, and the index gives none for {undated[1]}; "
            'use a mirror that does, or set as-of = "now"',
        )
    text = without_logins(re.sub(r"^warning: .*\n", "", output, flags=re.M).strip())
    if REFUSED.search(text):
        return HostProblem("no-index", f"a package index refused this machine; check its login\n{text}")
    if UNREACHABLE.search(text) or "Failed to fetch" in text or "network was disabled" in text:
        return HostProblem("no-index", f"a package index does not answer; check the network, or set indexes\n{text}")
    if "No solution found" not in text:
        return BuildProblem("resolve-failed", f"uv could not read what the packages need\n{text}")
    reasoning = " ".join(text.partition("cause:")[2].split() or text.split())
    reasoning = reasoning.replace(f"{_PROJECT} depends on", "the cell asks for").replace(_PROJECT, "the cell")
    reasoning = reasoning.replace("your requirements", "the cell's requirements")
    return Unsatisfiable(re.sub(r"\w+://[^\s`)]+", "the index", reasoning))

"""Runs uv's resolver, and selects the files of each release that the target can install."""

import dataclasses
import re
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import tomli_w
from packaging import tags
from packaging.requirements import Requirement

from dlc_matrix.catalog.tables import split_version
from dlc_matrix.errors import BuildError, HostError
from dlc_matrix.host.build_errors import summarize_build_failure
from dlc_matrix.host.network import REFUSED, UNREACHABLE, Network, make_upload_times_error, mask_logins
from dlc_matrix.host.secrets import make_build_masker
from dlc_matrix.locking.model import SOURCE, Pin, Pins, ResolveRequest, Target
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation, Once
from dlc_matrix.util.git_source import GitSource
from dlc_matrix.util.processes import run_process

# These are compiled against one build of torch, so they must come from the same index.
TORCH_FAMILY = frozenset({"torch", "torchvision", "torchaudio"})
# So are these, but PyTorch's index lacks them for some builds, such as xformers for the CPU.
OPTIONAL_FAMILY = frozenset({"torchcodec", "xformers"})
# dlc-matrix needs recent versions of these, so `as-of` does not apply to them.
_EXEMPT_FROM_AS_OF = ("pytest", "pytest-xdist", "pluggy", "execnet", "iniconfig")
_PROJECT = "the-cell"
# Cache pages for as long as PyPI allows. Many mirrors send no such header, so uv would fetch every page each time.
_CACHE_CONTROL = {"api": "max-age=600", "files": "max-age=365000000, immutable"}
# Only one thread looks for uv, because that initialises sysconfig, which is not thread-safe before Python 3.12.
_BINARY: Once[str] = Once()


class UnsatisfiableError(Exception):
    """No set of releases meets the requirements. The message is uv's reasoning, without addresses."""


def find_uv() -> str:
    try:
        from uv import find_uv_bin  # The host runtime works without it.
    except ImportError:
        raise HostError(
            ReasonCode.NOT_INSTALLED, "uv is not installed beside dlc-matrix; reinstall dlc-matrix"
        ) from None
    return _BINARY.get(None, find_uv_bin)


def resolve(
    request: ResolveRequest,
    network: Network,
    cancellation: Cancellation,
    preferred: Mapping[str, str],
    wheels_only: Sequence[str] = (),
) -> Pins:
    """Pin everything that `request` needs, keeping the `preferred` versions wherever they still fit."""
    compiler = _Compiler(network, cancellation, _read_sdist_metadata(request, network))
    options = [f"--only-binary={name}" for name in wheels_only]
    if request.lowest:
        request = dataclasses.replace(request, constraints=(*request.constraints, *_pin_lowest(request, compiler)))
    pins = compiler.compile(request, preferred, options)
    if not request.index:
        return pins
    # uv uses a package's named index only if the package is a direct requirement.
    if indirect := tuple(pin.name for pin in pins if pin.name in TORCH_FAMILY and not (pin.index or pin.url)):
        request = dataclasses.replace(request, requires=request.requires + indirect)
        pins = compiler.compile(request, preferred, options)
    for name in [pin.name for pin in pins if pin.name in OPTIONAL_FAMILY and not (pin.index or pin.url)]:
        moved = dataclasses.replace(
            request, requires=(*request.requires, name), sources=(*request.sources, (name, str(request.index)))
        )
        # If the index lacks the package, a warning later says that it was not built for the cell's CUDA version.
        try:
            pins, request = compiler.compile(moved, preferred, options), moved
        except UnsatisfiableError:
            continue
        except HostError as error:
            # PyTorch's index answers 403 for a package that it lacks. The login is good, because torch came from there.
            if "403 Forbidden" not in error.message:
                raise
    return pins


def _pin_lowest(request: ResolveRequest, compiler: "_Compiler") -> list[str]:
    """Pin the `lowest` packages on their own, as uv's lowest-direct would also lower pytest and unbounded ones."""
    kept = [
        requirement
        for requirement in map(Requirement, request.requires)
        if requirement.name in request.lowest or requirement.url or is_exact(requirement)
    ]
    alone = dataclasses.replace(request, requires=tuple(map(str, kept)))
    lowering = ["--resolution", "lowest-direct"]
    try:  # Try wheels first, because an old release rarely builds on a Python that it has no wheel for.
        pins = compiler.compile(alone, {}, [*lowering, *(f"--only-binary={name}" for name in request.lowest)])
    except UnsatisfiableError:
        pins = compiler.compile(alone, {}, lowering)
    return [f"{pin.name}=={pin.version}" for pin in pins if pin.name in request.lowest]


def _read_sdist_metadata(request: ResolveRequest, network: Network) -> list[dict[str, object]]:
    """Return uv's `dependency-metadata` for the packages that cannot be built on the host."""
    entries: list[dict[str, object]] = []
    for requirement in map(Requirement, request.requires):
        if requirement.name in request.unisolated and is_exact(requirement):
            from dlc_matrix.locking.index import IndexListing

            name, version = requirement.name, str(requirement.specifier).removeprefix("==")
            requirements = IndexListing(name, network, dict(request.sources).get(name)).read_sdist_requirements(version)
            entry = {
                "name": name,
                "version": version,
                "requires-dist": requirements,
                "provides-extra": [*requirement.extras],
            }
            if requirements is not None:
                entries.append(dict(entry))
    return entries


@dataclass(frozen=True)
class _Compiler:
    """Runs `uv pip compile` on a temporary project."""

    network: Network
    cancellation: Cancellation
    dependency_metadata: list[dict[str, object]]

    def compile(self, request: ResolveRequest, preferred: Mapping[str, str], options: Sequence[str] = ()) -> Pins:
        requirements = [Requirement(text) for text in request.requires]
        names = {requirement.name for requirement in requirements} - {
            requirement.name for requirement in requirements if requirement.url
        }
        sources = dict.fromkeys(names & TORCH_FAMILY, request.index) if request.index else {}
        sources |= {name: index for name, index in request.sources if name in names}
        # uv ignores a preferred version for a package with its own index, unless the preference names that index.
        index_fields = {name: {"index": self.network.index_url(index)} for name, index in sources.items()}
        earlier = [
            {"name": name, "version": version, **index_fields.get(name, {})} for name, version in preferred.items()
        ]
        files = {
            "pyproject.toml": tomli_w.dumps(self._build_pyproject(request, sources)),
            "uv.toml": tomli_w.dumps(self._build_settings(request)),
            "without.txt": "\n".join(request.without),
            "constraints.txt": "\n".join(request.constraints),
            "overrides.txt": "\n".join(request.overrides),
            "pylock.toml": tomli_w.dumps({"lock-version": "1.0", "created-by": "uv", "packages": earlier}),
        }
        with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
            directory = Path(scratch)
            for name, text in files.items():
                (directory / name).write_text(text, encoding="utf-8")
            command = [*_build_command(request), *options]
            finished = run_process(command, self.cancellation, env=self._build_environment(request), cwd=directory)
            if finished.code:
                raise _classify_failure(make_build_masker(self.network).text(finished.output.replace(scratch, ".")))
            packages = tomllib.loads((directory / "pylock.toml").read_text(encoding="utf-8")).get("packages", ())
        return tuple(
            _parse_pin(entry, request.target, sources.get(entry["name"]) or self._find_torch_index(entry, request))
            for entry in packages
        )

    def _find_torch_index(self, entry: dict[str, Any], request: ResolveRequest) -> str | None:
        """Return PyTorch's index if uv found a package there while it searched several indexes.

        That index has files with the same names as PyPI's but other contents, so the pin must say where it came from.
        """
        if request.nightly and re.search(r"\+|dev", entry.get("version", "")):
            return request.index
        searched = {*self.network.list_extra_torch_indexes(), *([str(request.index)] if request.nightly else [])}
        urls = [wheel.get("url", "") for wheel in entry.get("wheels", ())]
        return searched.pop() if len(searched) == 1 and any(map(self.network.is_on_torch_index, urls)) else None

    def _build_pyproject(self, request: ResolveRequest, sources: Mapping[str, str]) -> dict[str, object]:
        names = {index: index.replace("/", "-") for index in sources.values()}
        indexes = [
            {"name": name, "url": self.network.index_url(index), "explicit": True} for index, name in names.items()
        ]
        return {
            "project": {"name": _PROJECT, "version": "0", "dependencies": request.requires},
            "tool": {
                "uv": {"index": indexes, "sources": {name: {"index": names[index]} for name, index in sources.items()}}
            },
        }

    def _build_settings(self, request: ResolveRequest) -> dict[str, object]:
        settings: dict[str, object] = {"dependency-metadata": self.dependency_metadata}
        if self.network.page_cache and not request.nightly:
            settings["index"] = [{"url": self.network.default_index, "default": True, "cache-control": _CACHE_CONTROL}]
        return settings

    def _build_environment(self, request: ResolveRequest) -> dict[str, str]:
        environment = {**self.network.host_environment(), "GIT_TERMINAL_PROMPT": "0"}
        if self.network.page_cache and not request.nightly:
            environment.pop("UV_DEFAULT_INDEX", None)  # It would override the entry in uv.toml.
            return environment | {"UV_CACHE_DIR": str(self.network.page_cache)}
        if not (request.index and request.nightly):
            return environment
        # A nightly torch needs builds of triton that only its own index has, so that index is searched last.
        return environment | {
            "UV_INDEX": " ".join([*self.network.indexes.extra, self.network.default_index]),
            "UV_DEFAULT_INDEX": self.network.index_url(request.index),
            "UV_INDEX_STRATEGY": "unsafe-first-match",
        }


def _build_command(request: ResolveRequest) -> list[str]:
    command = [find_uv(), "pip", "compile", "pyproject.toml", "--output-file", "pylock.toml"]
    command += ["--config-file", "uv.toml", "--color", "never", "--python", sys.executable, "--no-python-downloads"]
    command += ["--python-version", request.target.python, "--python-platform", get_uv_platform(request.target)]
    command += ["--excludes", "without.txt", "--constraints", "constraints.txt", "--overrides", "overrides.txt"]
    # By default, uv chooses a pre-release only if no final release matches.
    prereleases = {
        requirement.name
        for requirement in map(Requirement, (*request.requires, *request.overrides))
        if requirement.specifier.prereleases
    }
    command += [f"--prerelease-package={name}=allow" for name in sorted(prereleases)]
    # PyTorch's indexes have no upload times.
    return command + build_as_of_options(
        request.target.as_of, request.requires, TORCH_FAMILY | OPTIONAL_FAMILY if request.index else ()
    )


def is_exact(requirement: Requirement) -> bool:
    return bool(re.fullmatch(r"==[^*,]+", str(requirement.specifier)))


def build_as_of_options(day: str | None, requirements: Iterable[str], exempt: Iterable[str] = ()) -> list[str]:
    if day is None:
        return []
    exact = [requirement.name for requirement in map(Requirement, requirements) if is_exact(requirement)]
    exemptions = (f"--exclude-newer-package={name}=false" for name in sorted({*_EXEMPT_FROM_AS_OF, *exact, *exempt}))
    return ["--exclude-newer", f"{day}T23:59:59Z", *exemptions]


def _parse_pin(entry: dict[str, Any], target: Target, index: str | None) -> Pin:
    name, version = entry["name"], entry.get("version", "0")
    if vcs := entry.get("vcs"):
        return Pin(name, version, url=str(GitSource(vcs["url"], vcs["commit-id"], vcs.get("subdirectory"))))
    files = {get_wheel_label(_get_filename(wheel)): wheel["hashes"].get("sha256") for wheel in entry.get("wheels", ())}
    if "sdist" in entry:
        files[SOURCE] = entry["sdist"]["hashes"].get("sha256")
    if archive := entry.get("archive"):
        label = get_wheel_label(_get_filename(archive)) if _get_filename(archive).endswith(".whl") else SOURCE
        files[label] = archive.get("hashes", {}).get("sha256")
    usable = select_usable_files({label: sha for label, sha in files.items() if sha}, target)
    if not usable:
        raise BuildError(
            ReasonCode.NO_HASH,
            f"{name} {version} cannot be locked: it has no SHA-256 hash; serve it from a package index",
        )
    sizes = [wheel.get("size") for wheel in entry.get("wheels", ()) if get_wheel_label(_get_filename(wheel)) in usable]
    size = sizes[0] if sizes else (archive or entry.get("sdist", {})).get("size")
    return Pin(name, version, index, usable, archive and archive.get("url"), size)


def _get_filename(file: dict[str, str]) -> str:
    return file.get("name") or unquote(urlsplit(file.get("url") or file["path"]).path).rpartition("/")[2]


def _classify_failure(output: str) -> Exception:
    """Return the exception for uv's error output."""
    if file := re.search(r"(\S+) is missing an upload date", output):
        return make_upload_times_error(file[1])
    text = mask_logins(re.sub(r"^warning: .*\n", "", output, flags=re.M).strip())
    if "Git operation failed" in text and not UNREACHABLE.search(text):
        return BuildError(
            ReasonCode.RESOLVE_FAILED, f"git could not fetch a package; check its URL and revision\n{text}"
        )
    if REFUSED.search(text):
        return HostError(ReasonCode.NO_INDEX, f"a package index denied access; check its credentials\n{text}")
    if UNREACHABLE.search(text) or "Failed to fetch" in text or "network was disabled" in text:
        return HostError(
            ReasonCode.NO_INDEX, f"a package index is unreachable; check the network, or set indexes\n{text}"
        )
    if "No solution found" not in text:
        summary = summarize_build_failure(text, on_host=True) or "uv could not read the dependencies of a package"
        return BuildError(ReasonCode.RESOLVE_FAILED, f"{summary}\n{text}")
    reasoning = " ".join(text.partition("cause:")[2].split() or text.split())
    reasoning = reasoning.replace(f"{_PROJECT} depends on", "the cell asks for").replace(_PROJECT, "the cell")
    reasoning = reasoning.replace("your requirements", "the cell's requirements")
    return UnsatisfiableError(re.sub(r"\w+://[^\s`)]+", "the index", reasoning))


_LEGACY_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


def select_usable_files(files: Mapping[str, str], target: Target) -> dict[str, str]:
    """Return the wheels that the target can install, or the source archive if there are none."""
    wheels = {label: sha for label, sha in files.items() if label != SOURCE and _is_supported(label, target)}
    return wheels or {label: sha for label, sha in files.items() if label == SOURCE}


def get_wheel_label(filename: str) -> str:
    """Return the part of a wheel's file name after the version, which is any build number and the tags."""
    return filename.removesuffix(".whl").split("-", 2)[2]


def get_uv_platform(target: Target) -> str:
    return f"{target.platform}-manylinux_2_{_get_glibc_minor(target)}"


def _get_glibc_minor(target: Target) -> int:
    """Return the newest glibc 2.x that the target satisfies and for which uv has a platform name."""
    minor = split_version(target.glibc)[1]
    if minor >= 31:
        return minor
    return 28 if minor >= 28 else 17


@cache
def _is_supported(label: str, target: Target) -> bool:
    return not _list_supported_tags(target).isdisjoint(tags.parse_tag("-".join(label.split("-")[-3:])))


@cache
def _list_supported_tags(target: Target) -> frozenset[tags.Tag]:
    minors = range(_get_glibc_minor(target), 4, -1)
    names = [
        *(f"manylinux_2_{minor}" for minor in minors),
        *(_LEGACY_MANYLINUX[minor] for minor in minors if minor in _LEGACY_MANYLINUX),
        "linux",
    ]
    platforms = [f"{name}_{target.platform}" for name in names]
    python = split_version(target.python)[:2]
    interpreter = f"cp{python[0]}{python[1]}"
    abi = interpreter + ("m" if python < (3, 8) else "")
    return frozenset(
        [*tags.cpython_tags(python, [abi], platforms), *tags.compatible_tags(python, interpreter, platforms)]
    )

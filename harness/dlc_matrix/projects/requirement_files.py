"""Reads requirement files as pip does."""

import argparse
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from packaging.utils import canonicalize_name

from dlc_matrix.host.network import IndexRole, mask_logins
from dlc_matrix.projects.collector import Collector, expand_variables
from dlc_matrix.projects.files import get_relative_name, read_text, report_malformed
from dlc_matrix.projects.model import ProjectError, Source

_PATTERNS = ("*[rR]equir*", "*/*[rR]equirements*", "requirements/*", "requirements/*/*", "reqs/*", "reqs*")
_RUNTIME_NAMES = ("", "base", "main", "common", "core", "default", "install", "prod", "production", "runtime")
_SECRET_VARIABLE = re.compile(r"\$\{\w*(TOKEN|SECRET|PASS|KEY|AUTH|CRED)\w*\}")
_INDEX_OPTIONS = {"index_url": IndexRole.DEFAULT, "extra_index_url": IndexRole.EXTRA, "find_links": IndexRole.LINKS}
_IGNORED_VALUES = (
    *("--no-binary", "--only-binary", "--all-releases", "--only-final"),
    *("--config-settings", "--global-option", "--install-option"),
)
_IGNORED_FLAGS = ("--pre", "--no-index", "--no-deps", "--no-build-isolation")


class _OptionParser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False)
        for names in ("-r --requirement", "-c --constraint", "-e --editable", "-f --find-links", "-i --index-url"):
            self.add_argument(*names.split(), action="append", default=[])
        for name in ("--extra-index-url", "--trusted-host", "--hash", "--use-feature"):
            self.add_argument(name, action="append", default=[])
        for name in _IGNORED_VALUES:
            self.add_argument(name, dest=name)
        self.add_argument("-C", dest="--config-settings")
        for name in (*_IGNORED_FLAGS, "--prefer-binary", "--require-hashes", "--no-cache-dir", "--upgrade"):
            self.add_argument(name, dest=name, action="store_true")

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


_OPTIONS = _OptionParser()


def find(root: Path) -> Iterator[Source]:
    paths = {path for pattern in _PATTERNS for path in root.glob(pattern) if path.suffix in (".txt", ".in", ".pip")}
    for path in sorted(paths, key=lambda path: (path.suffix != ".txt", len(path.parts), len(path.name), path)):
        entry = get_relative_name(root, path)
        words = re.findall(r"[a-z0-9]+", entry.removesuffix(path.suffix).lower())
        name = canonicalize_name(
            "-".join(dict.fromkeys(word for word in words if not re.fullmatch("requir.*|reqs", word)))
        )
        if path.is_file() and "constraint" not in name and not path.parent.name.endswith(".egg-info"):
            yield Source(entry, "" if name in _RUNTIME_NAMES else name)


def read(collector: Collector, path: Path, selector: str) -> bool:
    if path.suffix == ".toml" or path.name in ("tox.ini", "setup.cfg") or selector:
        return False
    _read_file(collector, path, (), constraint=False)
    return True


def split_logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, without comments and with continuation lines joined."""
    pending, first = "", 0
    for number, raw in enumerate([*text.splitlines(), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", raw).rstrip()
        first = first if pending else number
        pending += line.removesuffix("\\")
        if not line.endswith("\\"):
            if pending.strip():
                yield first, pending.strip()
            pending = ""


def read_line(
    collector: Collector,
    line: str,
    origin: str,
    file: Path,
    including: tuple[Path, ...] = (),
    *,
    constraint: bool = False,
) -> None:
    """Read one line in pip's syntax, which tox, conda and PDM use too. `file` holds the line."""
    start = re.search(r"(?:^|\s)--?[A-Za-z]", line)
    requirement, rest = (line[: start.start()], line[start.start() :]) if start else (line, "")
    # pip resolves a path against its working directory, which is usually the root.
    directories = (collector.root, file.parent) if including else (file.parent, collector.root)
    if editable := re.fullmatch(r"(?:-e\s*|--editable[=\s]+)(.+?)(\s+--?[A-Za-z].*)?", line):
        requirement, rest = editable[1].strip("\"'"), editable[2] or ""
    if _SECRET_VARIABLE.search(requirement):
        raise ProjectError(f"{origin}: a secret in a URL would be written to the lock; put it in ~/.netrc instead")
    with report_malformed(origin):
        if requirement:
            collector.add(
                expand_variables(requirement), origin, *directories, constraint=constraint, editable=bool(editable)
            )
        if rest:
            options = _OPTIONS.parse_args(shlex.split(rest.replace("\\", "/")))
            _apply_options(collector, options, origin)
            for names, bounds_only in ((options.requirement, constraint), (options.constraint, True)):
                for name in names:
                    if "://" in name:
                        raise ProjectError(f"{origin}: {mask_logins(name)} is not downloaded; commit a copy of it")
                    _read_file(collector, file.parent / expand_variables(name), including, constraint=bounds_only)


def _read_file(collector: Collector, path: Path, including: tuple[Path, ...], *, constraint: bool) -> None:
    if path.resolve() in including:
        raise ProjectError(f"{collector.get_name(path)} includes itself; remove that line")
    for number, line in split_logical_lines(read_text(collector.root, path)):
        origin = f"{collector.get_name(path)}:{number}"
        read_line(collector, line, origin, path, (*including, path.resolve()), constraint=constraint)


def _apply_options(collector: Collector, options: argparse.Namespace, origin: str) -> None:
    for option, role in _INDEX_OPTIONS.items():
        for address in getattr(options, option):
            collector.add_index(role, address, origin)
    for host in map(expand_variables, options.trusted_host):
        collector.indexes[IndexRole.TRUSTED.key(host)] = host
    for option in (*_IGNORED_VALUES, *_IGNORED_FLAGS):
        if getattr(options, option):
            collector.warn(origin, f"the option {option} is not applied")

"""The package indexes that the user's uv, pip and conda are set to use.

Only addresses are taken. Their constraints and extra folders would make a cell differ from its lock.
"""

import configparser
import contextlib
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from dlc_matrix.util.encoding import decode_text


@dataclass(frozen=True)
class Indexes:
    default: str | None = None
    extra: tuple[str, ...] = ()
    trusted_hosts: tuple[str, ...] = ()
    # Pages that link to the files of several packages.
    find_links: tuple[str, ...] = ()
    # pip takes the best version on any index. uv stops at the first index that has the package.
    best_match: bool = False


def load_user_indexes(environ: Mapping[str, str], project: Path) -> Indexes:
    """Each setting comes from the first of these that has it: uv's variables, pip's, uv's files, pip's."""
    sources = [
        _uv_variables(environ),
        _pip_variables(environ),
        *_uv_files(environ, project),
        _pip_files(environ),
    ]
    return Indexes(
        next((source.default for source in sources if source.default), None),
        next((source.extra for source in sources if source.extra), ()),
        next((source.trusted_hosts for source in sources if source.trusted_hosts), ()),
    )


def is_pytorch_index(address: str) -> bool:
    return bool(re.match(r"https?://download(-r2)?\.pytorch\.org(/|$)", address))


def find_conda_forge(environ: Mapping[str, str]) -> str:
    alias = environ.get("CONDA_CHANNEL_ALIAS") or environ.get("MAMBA_CHANNEL_ALIAS")
    home = _home(environ)
    for path in (environ.get("CONDARC"), home / ".mambarc", home / ".condarc", "/etc/conda/.condarc"):
        if not alias and path and (found := re.search(r"^channel_alias:\s*['\"]?([^\s'\"]+)", _read(path), re.M)):
            alias = found[1]
    return f"{alias.rstrip('/')}/conda-forge" if alias else "conda-forge"


def load_pip_options(environ: Mapping[str, str]) -> dict[str, str]:
    """The options in pip's files; a later file wins."""
    paths = [Path("/etc/xdg/pip/pip.conf"), Path("/etc/pip.conf"), _home(environ) / ".pip/pip.conf"]
    paths.append(_config_home(environ) / "pip/pip.conf")
    if own := environ.get("PIP_CONFIG_FILE"):
        paths = [Path(own)] if own == "/dev/null" else [*paths, Path(own)]
    parser = configparser.RawConfigParser(strict=False)
    for path in paths:
        with contextlib.suppress(configparser.Error):
            parser.read_string(_read(path))
    sections = [name for name in ("global", "install") if parser.has_section(name)]
    return {key.replace("_", "-"): value for name in sections for key, value in parser.items(name)}


def _uv_variables(environ: Mapping[str, str]) -> Indexes:
    default = environ.get("UV_DEFAULT_INDEX") or environ.get("UV_INDEX_URL")
    extra = f"{environ.get('UV_INDEX', '')} {environ.get('UV_EXTRA_INDEX_URL', '')}".split()

    def address(entry: str) -> str:
        named = re.fullmatch(r"([\w.-]+)=(.+)", entry)
        return add_login(named[2], named[1], environ) if named else entry

    hosts = tuple(environ.get("UV_INSECURE_HOST", "").split())
    return Indexes(address(default) if default else None, tuple(map(address, extra)), hosts)


def _pip_variables(environ: Mapping[str, str]) -> Indexes:
    return _pip({key[4:].lower().replace("_", "-"): environ[key] for key in environ if key.startswith("PIP_")})


def _pip_files(environ: Mapping[str, str]) -> Indexes:
    return _pip(load_pip_options(environ))


def _pip(options: Mapping[str, str]) -> Indexes:
    extra, hosts = (tuple(options.get(key, "").split()) for key in ("extra-index-url", "trusted-host"))
    return Indexes(options.get("index-url"), extra, hosts)


def _uv_files(environ: Mapping[str, str], project: Path) -> list[Indexes]:
    paths = [project / "uv.toml", project / "pyproject.toml", _config_home(environ) / "uv/uv.toml"]
    own = environ.get("UV_CONFIG_FILE")
    paths = [Path(own)] if own else [*paths, Path("/etc/uv/uv.toml")]
    return [_uv_file(path, environ, is_users=path.parent != project) for path in paths]


def _uv_file(path: Path, environ: Mapping[str, str], *, is_users: bool) -> Indexes:
    try:
        options = tomllib.loads(_read(path))
        options = options.get("tool", {}).get("uv", {}) if path.name == "pyproject.toml" else options
        options = {**options, **options.get("pip", {})}
        default, extra = options.get("index-url"), list(options.get("extra-index-url", ()))
        for index in options.get("index", ()):
            address = add_login(index["url"], index.get("name", ""), environ)
            if index.get("default"):
                default = address
            elif not index.get("explicit") and index.get("format") != "flat":
                extra.append(address)
        if not is_users:  # the cell's `cuda` chooses among PyTorch's indexes
            extra = [address for address in extra if not is_pytorch_index(address)]
        return Indexes(default, tuple(extra), tuple(options.get("allow-insecure-host", ())))
    except (tomllib.TOMLDecodeError, AttributeError, KeyError, TypeError):
        return Indexes()  # uv itself could not use this file either


def add_login(address: str, name: str, environ: Mapping[str, str], prefix: str = "UV_INDEX_") -> str:
    """Add the login that the environment has for the index of this name."""
    prefix += re.sub(r"\W", "_", name).upper()
    user, password = (quote(environ.get(f"{prefix}_{part}", ""), safe="") for part in ("USERNAME", "PASSWORD"))
    return address.replace("://", f"://{user}:{password}@", 1) if password and "@" not in address else address


def _home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("HOME") or Path.home())


def _config_home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("XDG_CONFIG_HOME") or _home(environ) / ".config")


def _read(path: str | Path) -> str:
    try:
        return decode_text(Path(path).read_bytes())
    except OSError:
        return ""

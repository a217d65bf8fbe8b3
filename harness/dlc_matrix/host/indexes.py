"""Reads which package indexes the user's uv, pip and conda are configured to use.

Only the URLs are read. Other settings, such as constraints and find-links, would make a cell differ from its lock.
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
    """Take each setting from the first source that has it: uv's variables, pip's, uv's files, then pip's."""
    sources = [
        _read_uv_variables(environ),
        _read_pip_variables(environ),
        *_read_uv_files(environ, project),
        _parse_pip_options(load_pip_options(environ)),
    ]
    return Indexes(
        next((source.default for source in sources if source.default), None),
        next((source.extra for source in sources if source.extra), ()),
        next((source.trusted_hosts for source in sources if source.trusted_hosts), ()),
    )


def is_pytorch_index(address: str) -> bool:
    return bool(re.match(r"https?://download(-r2)?\.pytorch\.org(/|$)", address))


def find_conda_forge(environ: Mapping[str, str]) -> str:
    """Return the conda-forge channel, at the user's mirror if one is configured."""
    alias = environ.get("CONDA_CHANNEL_ALIAS") or environ.get("MAMBA_CHANNEL_ALIAS")
    home = _home(environ)
    for path in (environ.get("CONDARC"), home / ".mambarc", home / ".condarc", "/etc/conda/.condarc"):
        if path and not alias:
            alias = _read_channel_alias(path)
    return f"{alias.rstrip('/')}/conda-forge" if alias else "conda-forge"


def _read_channel_alias(condarc: str | Path) -> str | None:
    text = _read_optional_file(condarc)
    if "channel_alias" not in text:
        return None
    import yaml  # Slow to import.

    try:
        settings = yaml.safe_load(text)
    except yaml.YAMLError:
        return None  # conda could not use this file either.
    alias = settings.get("channel_alias") if isinstance(settings, dict) else None
    return alias if isinstance(alias, str) else None


def load_pip_options(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the options in pip's configuration files. A later file overrides an earlier one."""
    paths = [Path("/etc/xdg/pip/pip.conf"), Path("/etc/pip.conf"), _home(environ) / ".pip/pip.conf"]
    paths.append(_config_home(environ) / "pip/pip.conf")
    if override := environ.get("PIP_CONFIG_FILE"):
        paths = [Path(override)] if override == "/dev/null" else [*paths, Path(override)]
    parser = configparser.RawConfigParser(strict=False)
    for path in paths:
        with contextlib.suppress(configparser.Error):
            parser.read_string(_read_optional_file(path))
    sections = [name for name in ("global", "install") if parser.has_section(name)]
    return {key.replace("_", "-"): value for name in sections for key, value in parser.items(name)}


def _read_uv_variables(environ: Mapping[str, str]) -> Indexes:
    default = environ.get("UV_DEFAULT_INDEX") or environ.get("UV_INDEX_URL")
    extra = f"{environ.get('UV_INDEX', '')} {environ.get('UV_EXTRA_INDEX_URL', '')}".split()

    def resolve(entry: str) -> str:
        named = re.fullmatch(r"([\w.-]+)=(.+)", entry)
        return add_login(named[2], named[1], environ) if named else entry

    hosts = tuple(environ.get("UV_INSECURE_HOST", "").split())
    return Indexes(resolve(default) if default else None, tuple(map(resolve, extra)), hosts)


def _read_pip_variables(environ: Mapping[str, str]) -> Indexes:
    return _parse_pip_options(
        {key[4:].lower().replace("_", "-"): environ[key] for key in environ if key.startswith("PIP_")}
    )


def _parse_pip_options(options: Mapping[str, str]) -> Indexes:
    extra, hosts = (tuple(options.get(key, "").split()) for key in ("extra-index-url", "trusted-host"))
    return Indexes(options.get("index-url"), extra, hosts)


def _read_uv_files(environ: Mapping[str, str], project: Path) -> list[Indexes]:
    paths = [project / "uv.toml", project / "pyproject.toml", _config_home(environ) / "uv/uv.toml"]
    override = environ.get("UV_CONFIG_FILE")
    paths = [Path(override)] if override else [*paths, Path("/etc/uv/uv.toml")]
    return [_read_uv_file(path, environ, is_user_config=path.parent != project) for path in paths]


def _read_uv_file(path: Path, environ: Mapping[str, str], *, is_user_config: bool) -> Indexes:
    try:
        options = tomllib.loads(_read_optional_file(path))
        options = options.get("tool", {}).get("uv", {}) if path.name == "pyproject.toml" else options
        options = {**options, **options.get("pip", {})}
        default, extra = options.get("index-url"), list(options.get("extra-index-url", ()))
        for index in options.get("index", ()):
            address = add_login(index["url"], index.get("name", ""), environ)
            if index.get("default"):
                default = address
            elif not index.get("explicit") and index.get("format") != "flat":
                extra.append(address)
        if not is_user_config:  # The cell's `cuda` decides which of PyTorch's indexes is used.
            extra = [address for address in extra if not is_pytorch_index(address)]
        return Indexes(default, tuple(extra), tuple(options.get("allow-insecure-host", ())))
    except (tomllib.TOMLDecodeError, AttributeError, KeyError, TypeError):
        return Indexes()  # uv could not use this file either.


def add_login(address: str, name: str, environ: Mapping[str, str], prefix: str = "UV_INDEX_") -> str:
    """Add the login that the environment has for the index of this name."""
    prefix += re.sub(r"\W", "_", name).upper()
    user, password = (quote(environ.get(f"{prefix}_{part}", ""), safe="") for part in ("USERNAME", "PASSWORD"))
    return address.replace("://", f"://{user}:{password}@", 1) if password and "@" not in address else address


def _home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("HOME") or Path.home())


def _config_home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("XDG_CONFIG_HOME") or _home(environ) / ".config")


def _read_optional_file(path: str | Path) -> str:
    try:
        return decode_text(Path(path).read_bytes())
    except OSError:
        return ""

"""Reads registry logins from Docker's config.json or Podman's auth.json, which needs no running engine."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from dlc_matrix.engines.errors import CredentialsError


@dataclass(frozen=True)
class RegistryLogin:
    basic: tuple[str, str] | None = field(repr=False)  # the user name and password
    identity_token: str | None = field(repr=False)


def load_login(registry_host: str) -> RegistryLogin:
    """Return the login that `docker login` or `podman login` stored, or that a credential helper provides."""
    from docker.auth import load_config
    from docker.errors import DockerException

    try:
        logins = (load_config(path).resolve_authconfig(registry_host) for path in [None, *_list_podman_files()])
        stored: dict[str, str] = next(filter(None, logins), {})
    except DockerException as error:
        raise CredentialsError(str(error)) from None
    # The keys are capitalised if they come from a credential helper.
    login = {key.lower(): value for key, value in stored.items()}
    username, password = login.get("username"), login.get("password")
    return RegistryLogin((username, password) if username and password else None, login.get("identitytoken"))


def _list_podman_files() -> list[str]:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    paths = [
        os.environ.get("REGISTRY_AUTH_FILE"),
        f"{runtime}/containers/auth.json" if runtime else f"/run/containers/{os.getuid()}/auth.json",
        f"{os.environ.get('XDG_CONFIG_HOME') or Path.home() / '.config'}/containers/auth.json",
    ]
    return [path for path in paths if path and os.access(path, os.R_OK)]

"""Reads registry logins from Docker's config.json, which needs no running engine."""

from dataclasses import dataclass, field

from dlc_matrix.engines.errors import CredentialsError


@dataclass(frozen=True)
class RegistryLogin:
    basic: tuple[str, str] | None = field(repr=False)  # the user name and password
    identity_token: str | None = field(repr=False)


def load_login(registry_host: str) -> RegistryLogin:
    """Return the login that `docker login` stored, or that the configured credential helper provides."""
    from docker.auth import load_config
    from docker.errors import DockerException

    try:
        stored = load_config().resolve_authconfig(registry_host) or {}
    except DockerException as error:
        raise CredentialsError(str(error)) from None
    # The keys are capitalised if they come from a credential helper.
    login = {key.lower(): value for key, value in stored.items()}
    username, password = login.get("username"), login.get("password")
    return RegistryLogin((username, password) if username and password else None, login.get("identitytoken"))

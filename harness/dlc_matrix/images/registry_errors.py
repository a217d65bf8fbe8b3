"""Recognises why a registry refused a request, and words the fix for that cause and that registry."""

import re

from dlc_matrix.catalog.uris import ECR_HOST

_DOCKER_HUB = "docker.io"
_ECR_PUBLIC = "public.ecr.aws"
_RATE_LIMITED = re.compile(r"too ?many ?requests|rate limit|rate exceeded", re.I)
_SERVER_FAILED = re.compile(r"500 Internal Server Error", re.I)
_LOGIN_EXPIRED = re.compile(r"token has expired", re.I)
_NO_REPOSITORY = re.compile(r"name[ _]unknown|does not exist in the registry", re.I)


def get_registry_host(reference: str) -> str:
    """Return the host of an image's registry. As in Docker, a first part that looks like no host is on Docker Hub."""
    first, slash, _ = reference.partition("/")
    return first if slash and (first == "localhost" or re.search(r"[.:]", first)) else _DOCKER_HUB


def format_login_command(reference: str, program: str) -> str:
    """Return the shell command with which `program`, such as docker, logs in to the image's registry."""
    host = get_registry_host(reference)
    if ecr := ECR_HOST.fullmatch(host):
        return f"aws ecr get-login-password --region {ecr['region']} | {program} login -u AWS --password-stdin {host}"
    if host == _ECR_PUBLIC:
        return f"aws ecr-public get-login-password --region us-east-1 | {program} login -u AWS --password-stdin {host}"
    return "docker login" if (program, host) == ("docker", _DOCKER_HUB) else f"{program} login {host}"


def suggest_fix_for_outage(reference: str, program: str, detail: str) -> str | None:
    """Return the fix if the registry answered, but cannot serve this or any other request for now."""
    host = get_registry_host(reference)
    if _RATE_LIMITED.search(detail):
        if ECR_HOST.fullmatch(host):
            return "it applied its rate limit, so try again with fewer machines at once"
        login = format_login_command(reference, program)
        return f"it applied its rate limit, so log in with `{login}` for a higher one, use a mirror, or try again later"
    if _SERVER_FAILED.search(detail):
        return "it reported an internal error, so try again later"
    return None


def suggest_login(reference: str, program: str, detail: str) -> str:
    login = format_login_command(reference, program)
    if _LOGIN_EXPIRED.search(detail) and ECR_HOST.fullmatch(get_registry_host(reference)):
        return f"an ECR login lasts 12 hours, so run `{login}` again, or use ECR's credential helper"
    return f"check its name, and log in with `{login}`"


def suggest_creating_repository(repository: str, detail: str) -> str | None:
    """Return the fix if this is an ECR repository that does not exist. Most other registries create one on a push."""
    host, _, name = repository.partition("/")
    ecr = ECR_HOST.fullmatch(host)
    if not (ecr and _NO_REPOSITORY.search(detail)):
        return None
    command = f"aws ecr create-repository --region {ecr['region']} --repository-name {name}"
    return f"the repository does not exist, so create it with `{command}`"

"""Stores layers and image metadata in the matrix's `registry`, and reads them back.

Metadata is what only a container engine can find out about an image. It is pushed as a tiny image of its own, so that a
machine without an engine, such as a Kubernetes runner, can read it.
"""

import contextlib
import dataclasses
import io
import json
import re
import tarfile
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlc_matrix.engines.base import ContainerEngine, Log
from dlc_matrix.engines.credentials import load_login
from dlc_matrix.engines.errors import CredentialsError, EngineError, RegistryError
from dlc_matrix.engines.model import LABEL
from dlc_matrix.errors import HostError
from dlc_matrix.host.network import UNREACHABLE
from dlc_matrix.images.bases import pull_image
from dlc_matrix.images.inspection import ImageInfo
from dlc_matrix.images.layers import REPOSITORY
from dlc_matrix.images.registry_errors import (
    format_login_command,
    suggest_creating_repository,
    suggest_fix_for_outage,
    suggest_login,
)
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import digest

if TYPE_CHECKING:
    from requests import Response

_NOT_FOUND = re.compile(r"manifest unknown|name unknown|not found|does not exist in the registry", re.I)
_MANIFEST_TYPES = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        "docker.distribution.manifest.v2",
        "docker.distribution.manifest.list.v2",
        "oci.image.manifest.v1",
        "oci.image.index.v1",
    )
)
LOOPBACK = re.compile(r"(localhost|127(\.\d+){3})(:\d+)?")
_TIMEOUT_SECONDS = 20
_RETRIED_STATUSES = (429, 500, 502, 503, 504)
_CHECK_NETWORK = "check its name and the network"
_METADATA_FILE = "note.json"

ImageMetadata = dict[str, Any]


def remote_name(registry: str, tag: str, architecture: str) -> str:
    """Return a layer's name in the registry. It includes the architecture, because local tags may not depend on it."""
    return f"{registry}:{tag.partition(':')[2]}-{architecture}"


class Registry:
    """Pulls and pushes layers through a container engine. Its methods take local tags."""

    def __init__(self, repository: str, engine: ContainerEngine, cancellation: Cancellation) -> None:
        self._repository = repository
        self._engine = engine
        self._cancellation = cancellation

    def remote_name_for(self, tag: str) -> str:
        return remote_name(self._repository, tag, self._engine.info.architecture)

    def contains(self, tag: str) -> bool:
        try:
            self._engine.check_remote_image(self.remote_name_for(tag))
        except CredentialsError as error:
            raise self._make_error("reach", error.detail) from None
        except RegistryError as error:
            # Some registries deny access to what they do not have yet. A push will show which it was.
            if _NOT_FOUND.search(error.detail) or error.status in (401, 403, 404):
                return False
            raise self._make_error("reach", error.detail) from None
        return True

    def pull(self, tag: str, log: Log) -> None:
        pull_image(self._engine, self.remote_name_for(tag), self._cancellation, log)
        self._engine.tag_image(self.remote_name_for(tag), tag)
        self._untag(tag)

    def push(self, tag: str, log: Log) -> None:
        self._engine.tag_image(tag, self.remote_name_for(tag))
        try:
            self._engine.push(self.remote_name_for(tag), self._cancellation, log)
        except RegistryError as error:
            raise self._make_error("push to", error.detail + self._describe_missing_repository(tag)) from None
        finally:
            self._untag(tag)

    def _describe_missing_repository(self, tag: str) -> str:
        """ECR drops the connection of a push to a missing repository, and gives the reason only for a lookup."""
        try:
            self._engine.check_remote_image(self.remote_name_for(tag))
        except RegistryError as error:
            return f"\n{error.detail}" if suggest_creating_repository(self._repository, error.detail) else ""
        return ""

    def _untag(self, tag: str) -> None:
        """Remove the remote name, which would otherwise keep the layers on disk after `clean`."""
        with contextlib.suppress(EngineError, OSError):
            self._engine.remove_image(self.remote_name_for(tag), keep_parents=True)

    def _make_error(self, verb: str, detail: str) -> HostError:
        repository, program = self._repository, self._engine.info.command
        fix = (
            suggest_creating_repository(repository, detail)
            or suggest_fix_for_outage(repository, program, detail)
            or (_CHECK_NETWORK if UNREACHABLE.search(detail) else suggest_login(repository, program, detail))
        )
        return HostError(ReasonCode.NO_REGISTRY, f"could not {verb} the registry {self._repository}; {fix}\n{detail}")


class RegistryClient:
    """Reads a registry over HTTP, without an engine, using the login that `docker login` stored."""

    def __init__(self, repository: str, certificates: Path | None) -> None:
        self._repository = repository
        self._host, _, self._path = repository.partition("/")
        self._verify = str(certificates) if certificates else True
        self._scheme = "https"
        self._authorization = ""

    def contains(self, tag: str) -> bool:
        return self._get(f"manifests/{tag}") is not None

    def fetch_first_layer(self, tag: str) -> bytes | None:
        """Return the lowest layer of an image as a tar archive, or None if the image does not exist."""
        manifest: Any = {"manifests": [{"digest": tag}]}
        try:
            while "manifests" in manifest:
                if (response := self._get(f"manifests/{manifest['manifests'][0]['digest']}")) is None:
                    return None
                manifest = response.json()
            response = self._get(f"blobs/{manifest['layers'][0]['digest']}")
        except (ValueError, LookupError, TypeError) as error:
            raise self._make_error(f"the manifest of {tag} is invalid: {error!r}") from None
        return None if response is None else response.content

    def _get(self, path: str) -> "Response | None":
        """Return the response, or None for status 404. Authenticate if the registry asks for it."""
        from requests import RequestException

        try:
            response = self._send_get(path)
            if response.status_code == 401:
                self._authorization = self._authorize(response.headers.get("WWW-Authenticate", ""))
                response = self._send_get(path)
        except (RequestException, CredentialsError) as error:
            raise self._make_error(str(error)) from None
        if response.status_code not in (200, 404):
            raise self._make_error(f"{response.status_code} {response.reason} {response.text:.300}".strip())
        return response if response.ok else None

    def _send_get(self, path: str) -> "Response":
        from requests import ConnectionError

        host = "registry-1.docker.io" if self._host == "docker.io" else self._host
        headers = {"Accept": _MANIFEST_TYPES}
        if self._authorization:
            headers["Authorization"] = self._authorization
        scheme = self._scheme
        try:
            return self._request("GET", f"{scheme}://{host}/v2/{self._path}/{path}", headers=headers)
        except ConnectionError:
            # Like Docker, fall back to plain HTTP only for a registry on this machine.
            if scheme == "http" or not LOOPBACK.fullmatch(host):
                raise
            self._scheme = "http"
            return self._send_get(path)

    def _authorize(self, challenge: str) -> str:
        """Return the Authorization header that answers a WWW-Authenticate challenge."""
        from requests import Request
        from requests.utils import parse_dict_header

        login = load_login(self._host)
        method, _, details = challenge.partition(" ")
        parameters = parse_dict_header(details)  # type: ignore[no-untyped-call]
        realm = parameters.get("realm")
        if method.lower() != "bearer" or not realm:
            return str(Request("GET", "http://unused", auth=login.basic).prepare().headers.get("Authorization", ""))
        scope = {"service": parameters.get("service", self._host), "scope": f"repository:{self._path}:pull"}
        if refresh := login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": refresh, "client_id": "dlc-matrix"}
            response = self._request("POST", realm, data={**scope, **grant})
        else:
            response = self._request("GET", realm, params=scope, auth=login.basic)
        response.raise_for_status()
        return f"Bearer {response.json().get('token') or response.json().get('access_token')}"

    def _request(self, method: str, url: str, auth: tuple[str, str] | None = None, **options: Any) -> "Response":
        import requests
        from requests.adapters import HTTPAdapter, Retry

        # Docker Hub's Retry-After can be hours, so it is not obeyed.
        retries = Retry(
            3,
            connect=0,
            read=0,
            other=0,
            status_forcelist=_RETRIED_STATUSES,
            backoff_factor=1,
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        with requests.Session() as session:
            for scheme in ("http://", "https://"):
                session.mount(scheme, HTTPAdapter(max_retries=retries))
            # If `auth` were None, requests would replace the Authorization header with a login from ~/.netrc.
            return session.request(
                method,
                url,
                auth=auth or (lambda request: request),
                verify=self._verify,
                timeout=_TIMEOUT_SECONDS,
                **options,
            )

    def _make_error(self, detail: str) -> HostError:
        login = format_login_command(self._repository, "docker")
        fix = suggest_fix_for_outage(self._repository, "docker", detail) or (
            f"check its name, and give this machine the config.json that `{login}` writes"
        )
        return HostError(ReasonCode.NO_REGISTRY, f"could not read the registry {self._repository}; {fix}\n{detail}")


def id_metadata_tag(reference: str) -> str:
    """Return the tag of the metadata that records the image id of a user's base image."""
    return f"{REPOSITORY}:note-{digest('id', reference)}"


def info_metadata_tag(reference: str) -> str:
    """Return the tag of the metadata that records an image's `ImageInfo`."""
    # The field names are part of the tag, so that a release with different fields never reads this metadata.
    # `content_id` is left out because it is optional.
    names = [field.name for field in dataclasses.fields(ImageInfo) if field.name != "content_id"]
    return f"{REPOSITORY}:note-{digest(names, reference)}"


def parse_metadata(layer: bytes | None) -> ImageMetadata | None:
    """Return None if the layer is missing or holds no valid metadata."""
    try:
        with tarfile.open(fileobj=io.BytesIO(layer or b"")) as tar:
            return dict(json.load(tar.extractfile(_METADATA_FILE) or io.BytesIO()))
    except (tarfile.TarError, KeyError, ValueError, TypeError):
        return None


def push_metadata(engine: ContainerEngine, registry: Registry, tag: str, metadata: ImageMetadata) -> None:
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
        content, archive = json.dumps(metadata).encode(), Path(scratch, "note.tar")
        with tarfile.open(archive, mode="w") as tar:
            member = tarfile.TarInfo(_METADATA_FILE)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
        engine.import_image(archive, tag, [f"LABEL {LABEL}.layer=note"])
    try:
        registry.push(tag, lambda line: None)
    finally:
        engine.remove_image(tag)

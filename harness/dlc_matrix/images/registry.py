"""Stores layers and image metadata in the matrix's `registry`, and reads them back."""

import contextlib
import dataclasses
import io
import json
import re
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlc_matrix.engines.base import ContainerEngine
from dlc_matrix.engines.credentials import load_login
from dlc_matrix.engines.errors import CredentialsError, EngineError, RegistryError
from dlc_matrix.engines.model import LABEL
from dlc_matrix.errors import HostError
from dlc_matrix.images.bases import format_login_command, pull_image
from dlc_matrix.images.inspection import ImageInfo
from dlc_matrix.images.layers import REPOSITORY
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import digest

_ABSENT = re.compile(r"manifest unknown|name unknown|not found|does not exist in the registry", re.I)
if TYPE_CHECKING:
    from requests import Response

_MANIFESTS = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        "docker.distribution.manifest.v2",
        "docker.distribution.manifest.list.v2",
        "oci.image.manifest.v1",
        "oci.image.index.v1",
    )
)
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3})(:\d+)?")
_SECONDS = 20
_FILE = "note.json"

ImageMetadata = dict[str, Any]


def remote_name(registry: str, tag: str, processor: str) -> str:
    """The lowest layers have one tag on every processor, and a registry may serve several."""
    return f"{registry}:{tag.partition(':')[2]}-{processor}"


class Registry:
    def __init__(self, repository: str, engine: ContainerEngine, cancellation: Cancellation) -> None:
        self._repository = repository
        self._engine = engine
        self._cancellation = cancellation

    def remote_name_for(self, tag: str) -> str:
        return remote_name(self._repository, tag, self._engine.info.architecture)

    def has(self, tag: str) -> bool:
        try:
            self._engine.check_remote_image(self.remote_name_for(tag))
        except CredentialsError as error:
            raise self._failure("reach", error.detail) from None
        except RegistryError as error:
            # Some registries deny access to what they do not have yet. A push will show which it was.
            if _ABSENT.search(error.detail) or error.status in (401, 403, 404):
                return False
            raise self._failure("reach", error.detail) from None
        return True

    def pull(self, tag: str, log: Callable[[str], None]) -> None:
        pull_image(self._engine, self.remote_name_for(tag), self._cancellation, log)
        self._engine.tag_image(self.remote_name_for(tag), tag)
        self._untag(tag)

    def push(self, tag: str, log: Callable[[str], None]) -> None:
        self._engine.tag_image(tag, self.remote_name_for(tag))
        try:
            self._engine.push(self.remote_name_for(tag), self._cancellation, log)
        except RegistryError as error:
            raise self._failure("push to", error.detail) from None
        finally:
            self._untag(tag)

    def _untag(self, tag: str) -> None:
        """Remove the remote name, which would otherwise keep the layers on disk after `clean`."""
        with contextlib.suppress(EngineError, OSError):
            self._engine.remove_image(self.remote_name_for(tag), keep_parents=True)

    def _failure(self, verb: str, detail: str) -> HostError:
        fix = f"check its name, and `{format_login_command(self._repository, self._engine.info.command)}`"
        return HostError("no-registry", f"could not {verb} the registry {self._repository}; {fix}\n{detail}")


class RegistryClient:
    """With the login that `docker login` stored, or that its credential helper gives."""

    def __init__(self, repository: str, certificates: Path | None) -> None:
        self._repository = repository
        self._host, _, self._path = repository.partition("/")
        self._verify = str(certificates) if certificates else True
        self._scheme = "https"
        self._authorization = ""

    def has(self, tag: str) -> bool:
        return self._get(f"manifests/{tag}") is not None

    def first_layer(self, tag: str) -> bytes | None:
        manifest: Any = {"manifests": [{"digest": tag}]}
        try:
            while "manifests" in manifest:
                if (reply := self._get(f"manifests/{manifest['manifests'][0]['digest']}")) is None:
                    return None
                manifest = reply.json()
            reply = self._get(f"blobs/{manifest['layers'][0]['digest']}")
        except (ValueError, LookupError, TypeError) as error:
            raise self._unreadable(f"its manifest for {tag} is not one: {error!r}") from None
        return None if reply is None else reply.content

    def _get(self, path: str) -> "Response | None":
        from requests import RequestException

        try:
            reply = self._ask(path)
            if reply.status_code == 401:
                self._authorization = self._answer(reply.headers.get("WWW-Authenticate", ""))
                reply = self._ask(path)
        except (RequestException, CredentialsError) as error:
            raise self._unreadable(str(error)) from None
        if reply.status_code not in (200, 404):
            raise self._unreadable(f"{reply.status_code} {reply.reason}")
        return reply if reply.ok else None

    def _ask(self, path: str) -> "Response":
        from requests import ConnectionError

        host = "registry-1.docker.io" if self._host == "docker.io" else self._host
        headers = {"Accept": _MANIFESTS, **({"Authorization": self._authorization} if self._authorization else {})}
        scheme = self._scheme
        try:
            return self._request("GET", f"{scheme}://{host}/v2/{self._path}/{path}", headers=headers)
        except ConnectionError:
            if scheme == "http" or not _LOOPBACK.fullmatch(host):  # the only hosts that Docker trusts without TLS
                raise
            self._scheme = "http"
            return self._ask(path)

    def _answer(self, challenge: str) -> str:
        """The Authorization header that the registry asks for."""
        from requests import Request

        login = load_login(self._host)
        terms = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if not challenge.lower().startswith("bearer") or "realm" not in terms:
            return str(Request("GET", "http://unused", auth=login.basic).prepare().headers.get("Authorization", ""))
        wanted = {"service": terms.get("service", self._host), "scope": f"repository:{self._path}:pull"}
        if refresh := login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": refresh, "client_id": "dlc-matrix"}
            reply = self._request("POST", terms["realm"], data={**wanted, **grant})
        else:
            reply = self._request("GET", terms["realm"], params=wanted, auth=login.basic)
        reply.raise_for_status()
        return f"Bearer {reply.json().get('token') or reply.json().get('access_token')}"

    def _request(self, method: str, url: str, auth: tuple[str, str] | None = None, **options: Any) -> "Response":
        import requests

        # With no `auth` at all, a login in ~/.netrc would replace the header.
        return requests.request(
            method, url, auth=auth or (lambda request: request), verify=self._verify, timeout=_SECONDS, **options
        )

    def _unreadable(self, detail: str) -> HostError:
        login = format_login_command(self._repository, "docker")
        fix = f"check its name, and give this machine the config.json that `{login}` writes"
        return HostError("no-registry", f"could not read the registry {self._repository}; {fix}\n{detail}")


def id_metadata_tag(reference: str) -> str:
    return f"{REPOSITORY}:note-{digest('id', reference)}"


def info_metadata_tag(reference: str) -> str:
    # A release whose facts have other fields looks for another note.
    return f"{REPOSITORY}:note-{digest([field.name for field in dataclasses.fields(ImageInfo)], reference)}"


def parse_metadata(layer: bytes | None) -> ImageMetadata | None:
    try:
        with tarfile.open(fileobj=io.BytesIO(layer or b"")) as tar:
            return dict(json.load(tar.extractfile(_FILE) or io.BytesIO()))
    except (tarfile.TarError, KeyError, ValueError, TypeError):
        return None


def push_metadata(engine: ContainerEngine, registry: Registry, tag: str, note: ImageMetadata) -> None:
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
        content, archive = json.dumps(note).encode(), Path(scratch, "note.tar")
        with tarfile.open(archive, mode="w") as tar:
            member = tarfile.TarInfo(_FILE)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
        engine.import_image(archive, tag, [f"LABEL {LABEL}.layer=note"])
    try:
        registry.push(tag, lambda line: None)
    finally:
        engine.remove_image(tag)

"""Reads from an image registry over HTTP, for a machine with no engine to ask through."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlc_matrix.engines.credentials import load_login
from dlc_matrix.engines.errors import CredentialsError
from dlc_matrix.errors import HostError
from dlc_matrix.images.bases import login_for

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


class RegistryApi:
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
        login = login_for(self._repository, "docker")
        fix = f"check its name, and give this machine the config.json that `{login}` writes"
        return HostError("no-registry", f"could not read the registry {self._repository}; {fix}\n{detail}")

"""Finding an image without a container engine, in a registry that uses token authentication."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from dlc_matrix.errors import HostError
from dlc_matrix.host.network import Network
from dlc_matrix.images.bases import bootstrap_tag_for
from dlc_matrix.images.image import describe_built_image
from dlc_matrix.images.publishing import PublishedImageFinder, describe_locked_image, pull_reference
from dlc_matrix.locking.model import LockedCell, Target
from support.matrices import only_cell

LOGIN = base64.b64encode(b"me:secret").decode()


class Handler(BaseHTTPRequestHandler):
    timeout = 0.05  # the client tries TLS first, and that request may never send a newline

    def do_GET(self):
        given = self.headers.get("Authorization")
        if self.path.startswith("/token?"):
            self.send_response(200 if given == f"Basic {LOGIN}" and "team%2Fcells%3Apull" in self.path else 401)
        elif given == "Bearer granted":
            self.send_response(200 if self.path.rpartition("/")[2] in self.server.tags else 404)
        else:
            self.send_response(401)
            self.send_header("WWW-Authenticate", f'Bearer realm="http://{self.server.host}/token",service="tests"')
        self.end_headers()
        self.wfile.write(b'{"token": "granted"}')

    def log_message(self, *_):
        pass


@pytest.fixture
def registry(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.host, server.tags = f"127.0.0.1:{server.server_port}", set()
        (tmp_path / "config.json").write_text(json.dumps({"auths": {server.host: {"auth": LOGIN}}}))
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_substitute_image_is_used_only_if_allowed_and_the_exact_one_is_missing(registry):
    def locked(substitutes):
        cell = only_cell(f'registry = "{registry.host}/team/cells"\nsubstitutes = {substitutes}')
        return LockedCell(cell, Target("x86_64", "2.35", "3.12.4"), "ubuntu22.04", "cpu", ())

    def found(substitutes):
        return PublishedImageFinder(locked(substitutes), Network.from_environment(Path())).find_image()

    on_debian = describe_built_image(locked("true"), bootstrap_tag_for("x86_64"), bootstrap_tag_for("x86_64"), ())
    registry.tags.add(pull_reference(on_debian).rpartition(":")[2])
    assert (found("true").tag, [deviation.kind for deviation in found("true").deviations]) == (on_debian.tag, ["base"])
    with pytest.raises(HostError, match="run `dlc-matrix build"):
        found("false")

    exact = describe_locked_image(locked("true"))
    registry.tags.add(pull_reference(exact).rpartition(":")[2])
    assert found("true") == exact

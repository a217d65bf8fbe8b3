"""Registries that answer with errors, as Docker Hub and ECR word them, seen through the real engine."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dlc_matrix.errors import HostError
from dlc_matrix.images.registry import RegistryClient
from dlc_matrix.util import concurrency

HUB_LIMIT = "You have reached your pull rate limit. You may increase the limit by authenticating and upgrading"


class FailingHandler(BaseHTTPRequestHandler):
    timeout = 0.5

    def handle(self):
        # A client tries TLS first, and falls back to HTTP when the connection closes.
        if self.rfile.peek(1)[:1].isalpha():
            super().handle()

    def do_GET(self):
        status, errors = (200, None) if self.path == "/v2/" else self.server.answer
        self.server.lookups += "/manifests/" in self.path and self.command == "GET"
        body = json.dumps({"errors": errors}).encode() if errors else b""
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def failing(monkeypatch):
    monkeypatch.setattr(concurrency, "RETRY_DELAYS", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), FailingHandler) as server:
        server.host, server.lookups = f"127.0.0.1:{server.server_port}", 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("answer", "words", "retries"),
    [
        ((429, [{"code": "TOOMANYREQUESTS", "message": HUB_LIMIT}]), "rate limit, so log in with `docker login 127", 0),
        ((429, [{"code": "TOOMANYREQUESTS", "message": "Rate exceeded"}]), "it applied its rate limit", 2),
        ((500, None), "it reported an internal error", 2),
    ],
)
def test_a_registry_that_answers_is_never_replaced_by_debian(repo, failing, answer, words, retries):
    failing.answer = answer
    repo.matrix(f'[[matrix]]\nname = "one"\nbase = "{failing.host}/cuda:12"\nsubstitutes = true')
    repo.cli("run", exits=3)
    assert repo.verdicts == {"one": ("not-run", "no-registry")}
    assert words in repo.results["one"]["reason"]["message"]
    assert repo.log("one").count("trying again") == retries


def test_a_machine_without_an_engine_retries_and_then_reports_a_rate_limit(failing):
    failing.answer = (429, [{"code": "TOOMANYREQUESTS", "message": "Rate exceeded"}])
    with pytest.raises(HostError, match="it applied its rate limit"):
        RegistryClient(f"{failing.host}/cells", None).contains("tag")
    assert failing.lookups == 4

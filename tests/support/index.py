"""A package index on loopback that serves small generated wheels."""

import base64
import contextlib
import hashlib
import io
import json
import re
import socket
import ssl
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote


def closed_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wheel(name, version, tag, requires, python, files):
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", f"Requires-Python: {python}"]
    fields += [f"Requires-Dist: {requirement}" for requirement in requires]
    fields += [f"Provides-Extra: {extra}" for extra in set(re.findall(r"extra == .(\w+)", " ".join(requires)))]
    files = {
        f"{module}/__init__.py": f"__version__ = {version!r}\n",
        **files,
        f"{info}/METADATA": "\n".join(fields) + "\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in files.items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return f"{module}-{version}-{tag}.whl", content.getvalue()


class _Server(ThreadingHTTPServer):
    # uv opens many connections at once. Each one beyond the default backlog of five would wait a second to try again.
    request_queue_size = 128


class Index:
    def __init__(self, *, login=None, certificate=None):
        self.login = login
        self.pages = {}
        self.files = {}
        self.requests = []
        self.missing_status = 404
        self.serves_ranges = False
        self.bytes_sent = 0
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.index = self
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.root = f"{'https' if certificate else 'http'}://{f'{login}@' if login else ''}{self.host}"
        self.url = f"{self.root}/simple"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def add(self, name, *versions, requires=(), python=">=3.6", tag="py3-none-any", at="simple", day=None, files=None):
        for version in versions:
            self._serve(name, *wheel(name, version, tag, requires, python, files or {}), at, python, day)

    def add_source(self, name, version, files, *, at="simple"):
        content = io.BytesIO()
        files = {"PKG-INFO": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n", **files}
        with tarfile.open(fileobj=content, mode="w:gz") as archive:
            for path, text in files.items():
                member = tarfile.TarInfo(f"{name}-{version}/{path}")
                member.size, member.mtime = len(text), 10**9
                archive.addfile(member, io.BytesIO(text.encode()))
        self._serve(name, f"{name}-{version}.tar.gz", content.getvalue(), at, ">=3.6", None)

    def _serve(self, name, filename, content, at, python, day):
        self.files[f"/{at}/{filename}"] = content
        self.pages.setdefault(f"/{at}/{name}/", []).append(
            {
                "filename": filename,
                "url": f"/{at}/{filename}",
                "hashes": {"sha256": hashlib.sha256(content).hexdigest()},
                "requires-python": python,
                "upload-time": f"{day or '2020-01-01'}T12:00:00Z",
            }
        )

    def render_page(self, path):
        page = {"meta": {"api-version": "1.0"}, "name": path.split("/")[-2], "files": self.pages[path]}
        return json.dumps(page).encode(), "application/vnd.pypi.simple.v1+json"


class PyTorchIndex(Index):
    """Behaves like download.pytorch.org/whl, which is a bucket of static files.

    Its pages are HTML without upload times, some links have no hash, and a missing page is 403 instead of 404.
    """

    def __init__(self):
        super().__init__()
        self.url = f"{self.root}/whl"
        self.missing_status = 403
        self.unhashed = set()  # The packages whose links have no hash.

    def render_page(self, path):
        def link(file):
            fragment = "" if path.split("/")[-2] in self.unhashed else f"#sha256={file['hashes']['sha256']}"
            return f'<a href="{quote(file["url"])}{fragment}">{file["filename"]}</a><br/>'

        return f"<html><body>{''.join(map(link, self.pages[path]))}</body></html>".encode(), "text/html"


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        # A client may hang up early. The server would print a traceback, into the captured output of the command.
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def do_GET(self):
        index, path = self.server.index, self.path.replace("%2B", "+")
        index.requests.append(path)
        if index.login and self.headers["Authorization"] != f"Basic {base64.b64encode(index.login.encode()).decode()}":
            self._send(401, b"")
        elif path in index.pages:
            self._send(200, *index.render_page(path))
        elif index.serves_ranges and path in index.files and self.headers["Range"]:
            content = index.files[path]
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self._send(206, content[first : last + 1], part=f"bytes {first}-{last}/{len(content)}")
        else:
            self._send(200 if path in index.files else index.missing_status, index.files.get(path, b""))

    def do_HEAD(self):
        self.do_GET()

    def _send(self, status, body, content_type="application/octet-stream", part=None):
        self.send_response(status)
        if part:
            self.send_header("Content-Range", part)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        if self.command == "GET":
            self.server.index.bytes_sent += len(body)
            self.wfile.write(body)

    def log_message(self, *_):
        pass

"""A proxy for the engine's socket, with which a test can drop connections or alter requests."""

import contextlib
import re
import socket
import threading


class EngineProxy:
    def __init__(self, engine, path, change=lambda request: request):
        """`change` receives each chunk from the client. It returns the chunk to forward, or None to disconnect."""
        self._upstream = engine.api._custom_adapter.socket_path
        self._change = change
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen()
        self._open = [self._listener]
        self.env = {"DOCKER_HOST": f"unix://{path}"}

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.cut()

    def cut(self):
        _hang_up(*self._open)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, upstream = self._listener.accept()[0], socket.socket(socket.AF_UNIX)
                upstream.connect(self._upstream)
                self._open += [client, upstream]
                for way in ((client, upstream, self._change), (upstream, client, bytes)):
                    threading.Thread(target=_pump, args=way, daemon=True).start()


def without(pattern):
    """Return a `change` function that overwrites a pattern with spaces, which keeps the request's length."""
    return lambda request: re.sub(pattern, lambda found: b" " * len(found[0]), request)


def _pump(source, sink, change):
    with contextlib.suppress(OSError):
        while (data := source.recv(2**16)) and (data := change(data)):
            sink.sendall(data)
    _hang_up(source, sink)


def _hang_up(*sockets):
    for one in sockets:
        with contextlib.suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)

"""A real image registry on loopback, behind a login."""

import base64
import json
import os
import shutil
import socket
import subprocess
import time

from support.index import closed_port

# me:secret, as bcrypt at its lowest cost.
HTPASSWD = "me:$2b$04$n2SwNKt1a5ogHxCaBDofhOaTvF8sQI3kUXE3JP.Bh7y9tWqAwDE.K"


class Registry:
    def __init__(self, directory, client="docker"):
        self._client = client
        self._port = closed_port()
        self.address = f"127.0.0.1:{self._port}"
        self._folder = directory
        # What a user has after `docker login`.
        self.login = {"DOCKER_CONFIG": str(directory)}
        directory.mkdir()
        auths = {self.address: {"auth": base64.b64encode(b"me:secret").decode()}}
        (directory / "config.json").write_text(json.dumps({"auths": auths}))
        (directory / "htpasswd").write_text(HTPASSWD)
        auth = {"htpasswd": {"realm": "tests", "path": str(directory / "htpasswd")}}
        # The in-memory store takes minutes for a large layer.
        storage = {"filesystem": {"rootdirectory": str(directory / "images")}}
        config = {"version": "0.1", "storage": storage, "http": {"addr": self.address}, "auth": auth}
        (directory / "registry.yml").write_text(json.dumps(config))

    def __enter__(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(["docker-registry", "serve", self._folder / "registry.yml"], **quiet)
        for _ in range(100):
            try:
                socket.create_connection(("127.0.0.1", self._port)).close()
                break
            except OSError:
                time.sleep(0.1)
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait()
        shutil.rmtree(self._folder / "images", ignore_errors=True)

    def hold(self, image, name):
        """Push the image under `name`, then remove that tag from the engine."""
        remote = f"{self.address}/{name}"
        for arguments in (["tag", image, remote], ["push", remote], ["rmi", remote]):
            subprocess.run(
                [self._client, *arguments], env={**os.environ, **self.login}, check=True, capture_output=True
            )
        return remote

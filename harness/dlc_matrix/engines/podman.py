"""The Podman engine. It serves most of Docker's API, so only the differences are here."""

import dataclasses
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from typing import Any

from docker.errors import create_api_error_from_http_exception
from requests import HTTPError

import docker
from dlc_matrix.engines import command_line, nvidia
from dlc_matrix.engines.base import Log
from dlc_matrix.engines.docker import DockerEngine, translate_errors
from dlc_matrix.engines.model import (
    BuildOutcome,
    BuildRequest,
    ContainerExit,
    ContainerRequest,
    ImageDetails,
    ImageSummary,
    Mount,
)
from dlc_matrix.engines.podman_cli import PodmanClient
from dlc_matrix.util.concurrency import Cancellation

# What Podman puts before the names of local images, and of those that arrive through Docker's API.
_IMPLIED_REGISTRY = re.compile(r"^(localhost/|docker\.io/(library/)?)")
_CLEANUP_SECONDS = 30


class PodmanEngine(DockerEngine):
    """Implements `ContainerEngine`, where the methods are documented."""

    def __init__(self, api: docker.APIClient, system: Mapping[str, Any], client: PodmanClient) -> None:
        super().__init__(api, system)
        self._client = client
        # Where Podman cannot set a limit on processes, it sets no default either, and may refuse a request for one.
        self._limits_processes = bool(system.get("PidsLimit")) and (
            not self.info.is_rootless or system.get("CgroupDriver") == "systemd"
        )
        self.info = dataclasses.replace(
            self.info,
            name="Podman",
            command="podman",
            has_nvidia_runtime=False,
            cdi_gpus=nvidia.read_cdi_gpus(nvidia.CDI_DIRECTORIES if self.info.is_local else ()),
            has_local_digests=True,
        )

    def check_builder(self) -> str:
        self._client.require_installed()
        return "podman build"

    def build(self, request: BuildRequest, cancellation: Cancellation, log: Log) -> BuildOutcome:
        return self._client.build(request, cancellation, log)

    def find_build_cache(self, step: re.Pattern[str]) -> list[str]:
        """The builds keep no cache, but a killed one leaves a container that keeps its image from being removed."""
        return self._client.list_working_containers() if shutil.which("podman") else []

    def remove_build_cache(self, ids: Sequence[str]) -> None:
        self._client.remove_working_containers(ids)

    def inspect_image(self, reference: str) -> ImageDetails | None:
        image = super().inspect_image(reference)
        if image is None:
            return None
        digests = (_IMPLIED_REGISTRY.sub("", name) for name in image.digests if not name.startswith("localhost/"))
        return dataclasses.replace(image, digests=tuple(digests))

    def list_images(self, repository: str) -> list[ImageSummary]:
        # Podman lists an image once for each of its names.
        images = {image.id: image for image in super().list_images(repository)}
        return [
            dataclasses.replace(image, tags=tuple(dict.fromkeys(_IMPLIED_REGISTRY.sub("", tag) for tag in image.tags)))
            for image in images.values()
        ]

    def pull(self, reference: str, cancellation: Cancellation, log: Log) -> None:
        self._client.pull(reference, cancellation, log)

    def push(self, tag: str, cancellation: Cancellation, log: Log) -> None:
        self._client.push(tag, cancellation, log)

    def check_remote_image(self, reference: str) -> None:
        self._client.check_remote_image(reference)

    @translate_errors
    def create(self, name: str, request: ContainerRequest) -> None:
        """This uses Podman's own API. Before version 5.4, its copy of Docker's drops every request for GPUs."""
        self._call("POST", "containers/create", self._describe_container(name, request))
        if request.memory:
            self._require_memory_limit(name, request.memory)

    def _call(self, method: str, path: str, body: object = None) -> Any:
        """Send a request to Podman's own API."""
        url = f"{self.api.base_url}/v4.0.0/libpod/{path}"
        response = self.api.request(method, url, json=body, timeout=self.api.timeout)
        try:
            response.raise_for_status()
        except HTTPError as error:
            create_api_error_from_http_exception(error)
        return response.json()

    def _describe_container(self, name: str, request: ContainerRequest) -> dict[str, object]:
        limits: dict[str, object] = {}
        if request.memory:
            limits["memory"] = {"limit": request.memory, "swap": request.memory}
        if self._limits_processes:
            # Docker has no limit. Podman's 2,048 counts threads, which data loaders on a large machine can exceed.
            limits["pids"] = {"limit": -1}
        specification = {
            "name": name,
            "image": request.image,
            "entrypoint": [request.entrypoint],
            "command": list(request.arguments),
            "user": request.user,
            "work_dir": request.working_directory,
            "env": dict(request.environment),
            "httpproxy": False,
            "labels": dict(request.labels),
            "init": request.init,
            "systemd": "false",
            "shm_size": request.shm_size,
            "devices": [{"path": device} for device in nvidia.choose_cdi_devices(self.info, request)],
            "mounts": [_describe_mount(mount) for mount in request.mounts if mount.kind == "bind"],
            "volumes": [_describe_mount(mount) for mount in request.mounts if mount.kind == "volume"],
            "log_configuration": {"driver": "k8s-file" if request.keep_logs else "none"},
            "resource_limits": limits or None,
            "netns": None if request.network else {"nsmode": "none"},
            "selinux_opts": ["disable"] if _uses_host_files(request) else None,
        }
        return {key: value for key, value in specification.items() if value is not None}

    @translate_errors
    def wait(self, name: str, timeout: int | None = None) -> ContainerExit:
        """Also wait for Podman to unmount the container, which would cut short a copy that had begun by then."""
        exited = super().wait(name, timeout)
        deadline = time.monotonic() + _CLEANUP_SECONDS
        while self._call("GET", f"containers/{name}/json")["State"]["Status"] == "stopped":
            if time.monotonic() > deadline:  # Nothing is cleaning up, so nothing will unmount it either.
                break
            time.sleep(0.02)
        return exited

    def remove_container(self, name: str) -> None:
        # Even with `force`, Podman gives a running container ten seconds to stop.
        self.kill(name)
        super().remove_container(name)

    def format_run_command(
        self, request: ContainerRequest, *, forwarded: Sequence[str] = (), stdin: bool = False, tty: bool = False
    ) -> list[str]:
        options = ["--http-proxy=false", *command_line.format_cdi_options(self.info, request)]
        if self._limits_processes:
            options.append("--pids-limit=-1")
        if _uses_host_files(request):
            options += ["--security-opt", "label=disable"]
        return command_line.format_run_command(
            self._client.argv, options, request, forwarded=forwarded, stdin=stdin, tty=tty
        )


def _describe_mount(mount: Mount) -> dict[str, object]:
    mode = "ro" if mount.read_only else "rw"
    if mount.kind == "volume":
        return {"Name": mount.source, "Dest": mount.target, "Options": [mode]}
    return {"type": "bind", "source": mount.source, "destination": mount.target, "options": ["rbind", mode]}


def _uses_host_files(request: ContainerRequest) -> bool:
    """SELinux denies a container the host's devices and files, unless they are relabelled or it is unconfined."""
    return bool(request.gpus) or any(mount.kind == "bind" for mount in request.mounts)

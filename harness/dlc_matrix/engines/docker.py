"""The Docker engine, driven through the Docker SDK."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from docker.errors import APIError, DockerException, NotFound
from docker.types import DeviceRequest, LogConfig, Mount
from requests import RequestException

import docker
from dlc_matrix.engines import command_line, docker_cache, docker_cli, nvidia
from dlc_matrix.engines.base import Log, OutputChunk
from dlc_matrix.engines.docker_system import describe_docker
from dlc_matrix.engines.errors import (
    ContainerStartError,
    CredentialsError,
    EngineError,
    EngineUnavailableError,
    GpuStartError,
    NoGpuSupportError,
    RegistryError,
    RequestRefusedError,
)
from dlc_matrix.engines.model import (
    BuildOutcome,
    BuildRequest,
    ContainerExit,
    ContainerRequest,
    ContainerSummary,
    EngineInfo,
    ImageDetails,
    ImageSummary,
)
from dlc_matrix.host.architecture import normalize_architecture
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import digest

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

_GPU_FAILURE = re.compile(r"device driver|CDI|nvidia|prestart hook", re.I)
# Since version 29.3, an engine that has no NVIDIA driver tries AMD's, and reports what that one found.
_NO_GPU_SUPPORT = re.compile(
    "could not select device driver|failed to discover GPU vendor from CDI|AMD CDI spec not found"
    r"|unresolvable CDI devices nvidia\.com/gpu=all"
)
# The settings of an image that affect what is built on it or run in it.
_IMAGE_SETTINGS = ("Cmd", "Entrypoint", "Env", "Labels", "OnBuild", "Shell", "User", "Volumes", "WorkingDir")


@contextlib.contextmanager
def _translating(engine_name: str) -> Iterator[None]:
    """Turn the SDK's exceptions into engine errors."""
    try:
        yield
    except APIError as error:
        raise RequestRefusedError(engine_name, _describe(error)) from None
    except (DockerException, RequestException, ConnectionError) as error:
        message = f"the {engine_name} engine stopped responding; check that it is running\n{error}"
        raise EngineUnavailableError(message) from None


def translate_errors(method: Method) -> Method:
    @functools.wraps(method)
    def call(engine: "DockerEngine", *arguments: object, **options: object) -> object:
        with _translating(engine.info.name):
            return method(engine, *arguments, **options)

    return cast(Method, call)


@contextlib.contextmanager
def _translate_registry_errors() -> Iterator[None]:
    with _translating("Docker"):
        try:
            yield
        except APIError as error:
            raise RegistryError(_describe(error), error.status_code) from None
        except DockerException as error:
            # The SDK runs the user's credential helper before it contacts the engine.
            raise CredentialsError(str(error)) from None


class DockerEngine:
    """Implements `ContainerEngine`, where the methods are documented."""

    def __init__(self, api: docker.APIClient, system: Mapping[str, Any]) -> None:
        """`system` is the output of `docker info`."""
        self.api = api
        self.info = describe_docker(system, is_local=api.base_url == "http+docker://localhost")
        self._has_cgroups = system.get("CgroupDriver") != "none"

    def check_builder(self) -> str:
        return f"BuildKit, through {docker_cli.find_buildkit_client()}"

    def build(self, request: BuildRequest, cancellation: Cancellation, log: Log) -> BuildOutcome:
        return docker_cli.build(self.info, request, cancellation, log)

    @translate_errors
    def import_image(self, archive: Path, tag: str, instructions: Sequence[str]) -> None:
        # The whole name goes in `repository`, because Podman 4 ignores the parameter for the tag.
        reply = self.api.import_image_from_file(str(archive), repository=tag, changes=list(instructions))
        if self._inspect_image(tag) is None:
            message = f"the {self.info.name} engine did not import {tag}\n{reply}"
            raise EngineError(ReasonCode.ENGINE_ERROR, message, str(reply))

    @translate_errors
    def find_build_cache(self, step: re.Pattern[str]) -> list[str]:
        return docker_cache.select_records(self.api.df().get("BuildCache") or [], step)

    @translate_errors
    def remove_build_cache(self, ids: Sequence[str]) -> None:
        if ids:  # An empty filter would match every entry.
            self.api.prune_builds(filters={"id": "|".join(ids)}, all=True)  # type: ignore[arg-type]

    def inspect_image(self, reference: str) -> ImageDetails | None:
        image = self._inspect_image(reference)
        if image is None:
            return None
        config = image.get("Config") or {}
        variables = (entry.partition("=") for entry in config.get("Env") or ())
        settings = {key: config[key] for key in _IMAGE_SETTINGS if config.get(key)}
        return ImageDetails(
            id=image["Id"],
            content_id=digest(image["RootFS"].get("Layers"), settings, length=64),
            architecture=normalize_architecture(image.get("Architecture")),
            digests=tuple(image.get("RepoDigests") or ()),
            environment={name: value for name, _, value in variables},
            labels=config.get("Labels") or {},
        )

    @translate_errors
    def _inspect_image(self, reference: str) -> dict[str, Any] | None:
        try:
            return dict(self.api.inspect_image(reference))  # type: ignore[no-untyped-call]
        except NotFound:
            return None

    @translate_errors
    def list_images(self, repository: str) -> list[ImageSummary]:
        return [_summarize_image(image) for image in self.api.images(repository)]

    @translate_errors
    def list_untagged_images(self, label: str) -> list[ImageSummary]:
        return [_summarize_image(image) for image in self.api.images(filters={"label": label, "dangling": True})]

    @translate_errors
    def tag_image(self, reference: str, tag: str) -> None:
        repository, _, version = tag.rpartition(":")
        self.api.tag(reference, repository, version)

    @translate_errors
    def save_image(self, reference: str) -> Iterator[bytes]:
        # Without a timeout, because the engine writes the whole archive before it sends any of it.
        response = self.api.get(f"{self.api.base_url}/images/{reference}/get", stream=True, timeout=None)
        if not response.ok:
            raise RequestRefusedError(self.info.name, response.text.strip())
        return _translate_stream_errors(self.info.name, response.iter_content(2**20))

    @translate_errors
    def remove_image(self, reference: str, *, force: bool = False, keep_parents: bool = False) -> None:
        self.api.remove_image(reference, force=force, noprune=keep_parents)

    @_translate_registry_errors()
    def pull(self, reference: str, cancellation: Cancellation, log: Log) -> None:
        _follow_transfer(self.api.pull(reference, stream=True, decode=True), cancellation, log)

    @_translate_registry_errors()
    def push(self, tag: str, cancellation: Cancellation, log: Log) -> None:
        repository, _, version = tag.rpartition(":")
        _follow_transfer(self.api.push(repository, version, stream=True, decode=True), cancellation, log)

    @_translate_registry_errors()
    def check_remote_image(self, reference: str) -> None:
        self.api.inspect_distribution(reference)  # type: ignore[no-untyped-call]

    @translate_errors
    def create(self, name: str, request: ContainerRequest) -> None:
        host_config = self.api.create_host_config(
            init=request.init or None,
            device_requests=_device_requests(self.info, request),
            runtime=nvidia.choose_runtime(self.info, request),
            shm_size=request.shm_size,
            mem_limit=request.memory,
            memswap_limit=request.memory,
            mounts=[Mount(mount.target, mount.source, mount.kind, mount.read_only) for mount in request.mounts],
            network_mode=None if request.network else "none",
            log_config=LogConfig(type="json-file" if request.keep_logs else "none"),
        )
        self.api.create_container(
            request.image,
            entrypoint=[request.entrypoint],
            command=list(request.arguments),
            name=name,
            user=request.user,
            working_dir=request.working_directory,
            environment=dict(request.environment),
            labels=dict(request.labels),
            host_config=host_config,
        )
        if request.gpus and not self.api.inspect_container(name)["HostConfig"].get("DeviceRequests"):
            raise EngineError(
                ReasonCode.GPU_UNUSABLE, "the engine dropped the request for GPUs; use Docker 19.03 or later"
            )
        if request.memory:
            self._require_memory_limit(name, request.memory)

    def _require_memory_limit(self, name: str, memory: int) -> None:
        """An engine drops a limit that it cannot apply, with a warning at most. Without cgroups, it ignores it."""
        if not self._has_cgroups or self.api.inspect_container(name)["HostConfig"].get("Memory") != memory:
            enable = "use cgroup v2 with systemd" if self.info.is_rootless else "enable the kernel's memory cgroup"
            fix = f"{enable}, or remove the memory setting"
            raise EngineError(ReasonCode.UNSUPPORTED, f"the engine dropped the cell's memory limit; {fix}")

    @translate_errors
    def copy_in(self, name: str, directory: str, archive: bytes | BinaryIO) -> None:
        self.api.put_archive(name, directory, archive)

    @contextlib.contextmanager
    def attach(self, name: str) -> Iterator[Iterator[OutputChunk]]:
        # Podman sets the container up when a client attaches, so that is when it reports a failure to start.
        with _translating(self.info.name), self._translate_start_errors():
            chunks = self.api.attach(name, stream=True, demux=True)
        try:
            yield _translate_stream_errors(self.info.name, chunks)
        finally:
            with _translating(self.info.name):
                chunks.close()

    @translate_errors
    def start(self, name: str) -> None:
        with self._translate_start_errors():
            self.api.start(name)

    @contextlib.contextmanager
    def _translate_start_errors(self) -> Iterator[None]:
        try:
            yield
        except APIError as error:
            detail = _describe(error)
            if _NO_GPU_SUPPORT.search(detail):
                raise NoGpuSupportError(self.info.name, detail) from None
            if _GPU_FAILURE.search(detail):
                raise GpuStartError(self.info.name, detail) from None
            raise ContainerStartError(self.info.name, detail) from None

    @translate_errors
    def wait(self, name: str, timeout: int | None = None) -> ContainerExit:
        code = self.api.wait(name, timeout=timeout)["StatusCode"]
        return ContainerExit(code, self.api.inspect_container(name)["State"]["OOMKilled"])

    def kill(self, name: str) -> None:
        with contextlib.suppress(DockerException, OSError):
            self.api.kill(name)

    @translate_errors
    def read_logs(self, name: str, *, stderr: bool = True, tail: int | None = None) -> str:
        return self.api.logs(name, stderr=stderr, tail="all" if tail is None else tail).decode(errors="replace")

    @translate_errors
    def copy_out(self, name: str, path: str) -> Iterator[bytes] | None:
        try:
            chunks, _ = self.api.get_archive(name, path)
        except NotFound:
            return None
        return _translate_stream_errors(self.info.name, chunks)

    @translate_errors
    def commit(self, name: str) -> str:
        return "sha256:" + str(self.api.commit(name)["Id"]).removeprefix("sha256:")  # Podman leaves the prefix out.

    @translate_errors
    def list_containers(self, label: str | None = None) -> list[ContainerSummary]:
        containers = self.api.containers(all=True, filters={"label": label} if label else None)
        return [_summarize_container(container) for container in containers]

    @translate_errors
    def remove_container(self, name: str) -> None:
        self.api.remove_container(name, force=True, v=True)

    def format_run_command(
        self, request: ContainerRequest, *, forwarded: Sequence[str] = (), stdin: bool = False, tty: bool = False
    ) -> list[str]:
        options = docker_cli.format_gpu_options(self.info, request)
        return command_line.format_run_command(["docker"], options, request, forwarded=forwarded, stdin=stdin, tty=tty)

    @translate_errors
    def list_volumes(self) -> list[str]:
        return [volume["Name"] for volume in self.api.volumes()["Volumes"] or ()]

    @translate_errors
    def remove_volume(self, name: str) -> None:
        self.api.remove_volume(name)


def _describe(error: APIError) -> str:
    return str(error.explanation or error)


def _translate_stream_errors(engine_name: str, stream: Iterable[T]) -> Iterator[T]:
    with _translating(engine_name):
        # `yield from` would close the stream again when this generator is discarded.
        for item in stream:  # noqa: UP028
            yield item


def _follow_transfer(entries: Iterable[Mapping[str, Any]], cancellation: Cancellation, log: Log) -> None:
    for entry in entries:
        cancellation.check()
        # Once the response has begun, the engine reports a failure as an entry in the stream.
        if "error" in entry:
            raise RegistryError(entry["error"])
        if "status" in entry and not entry.get("progressDetail"):
            log(f"{entry.get('id', '')} {entry['status']}".strip())


def _device_requests(info: EngineInfo, request: ContainerRequest) -> list[DeviceRequest] | None:
    """Return what `--device` or `--gpus` sends. Without GPUs there is no request, as an empty one can mean all."""
    if not request.gpus:
        return None
    if devices := nvidia.choose_cdi_devices(info, request):
        return [DeviceRequest(driver="cdi", device_ids=devices)]
    if request.gpus == "all":
        return [DeviceRequest(count=-1, capabilities=[["gpu"]])]
    return [DeviceRequest(device_ids=list(request.gpus), capabilities=[["gpu"]])]


def _summarize_image(image: Mapping[str, Any]) -> ImageSummary:
    tags = tuple(tag for tag in image["RepoTags"] or () if tag != "<none>:<none>")
    return ImageSummary(image["Id"], tags, image["Labels"] or {}, image["Created"])


def _summarize_container(container: Mapping[str, Any]) -> ContainerSummary:
    names = container["Names"] or [container["Id"]]
    return ContainerSummary(
        name=names[0].lstrip("/"),
        image_id=container["ImageID"],
        labels=container["Labels"] or {},
        volumes=frozenset(mount["Name"] for mount in container["Mounts"] or () if "Name" in mount),
        has_exited=container["State"] in ("exited", "stopped"),  # Podman uses both.
    )

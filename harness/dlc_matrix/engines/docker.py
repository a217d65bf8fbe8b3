"""The Docker engine, driven through the Docker SDK."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from docker.errors import APIError, DockerException, NotFound
from docker.types import DeviceRequest, LogConfig, Mount
from requests import RequestException

import docker
from dlc_matrix.engines import docker_cli, docker_layers
from dlc_matrix.engines.base import Log, OutputChunk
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
    LayerRequest,
)
from dlc_matrix.host.architecture import normalize_architecture
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation

T = TypeVar("T")

_NAME = "Docker"
_GPU_FAILURE = re.compile(r"device driver|CDI|nvidia|prestart hook", re.I)


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    """Turn the SDK's exceptions into engine errors. This also serves as a decorator."""
    try:
        yield
    except APIError as error:
        raise RequestRefusedError(_NAME, _describe(error)) from None
    except (DockerException, RequestException, ConnectionError) as error:
        message = f"the Docker engine stopped responding; check that it is running\n{error}"
        raise EngineUnavailableError(message) from None


@contextlib.contextmanager
def _translate_registry_errors() -> Iterator[None]:
    with _translate_errors():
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
        self.info = EngineInfo(
            name=_NAME,
            command="docker",
            version=system["ServerVersion"],
            architecture=normalize_architecture(system["Architecture"]),
            storage_directory=Path(system["DockerRootDir"]),
            is_local=api.base_url == "http+docker://localhost",
            lists_nvidia_support="nvidia" in str([system.get("Runtimes"), system.get("DiscoveredDevices")]),
            can_add_layers=docker_layers.accepts_partial_archives(system),
        )

    @classmethod
    def connect(cls) -> "DockerEngine":
        try:
            api = docker.from_env(timeout=300, max_pool_size=64).api
            system = api.info()
        except (DockerException, OSError) as error:
            if "Permission denied" in str(error):
                fix = "add your user to the docker group"
            else:
                fix = "start Docker, set DOCKER_HOST, or use --runtime venv"
            raise EngineUnavailableError(f"cannot connect to the Docker engine; {fix}\n{error}") from None
        if system["OSType"] != "linux":
            raise EngineUnavailableError("the engine runs Windows containers; switch it to Linux containers")
        return cls(api, system)

    def check_builder(self) -> str:
        return f"BuildKit, through {docker_cli.find_buildkit_client()}"

    def build(self, request: BuildRequest, cancellation: Cancellation, log: Log) -> BuildOutcome:
        return docker_cli.build(request, cancellation, log)

    @_translate_errors()
    def add_layer(self, request: LayerRequest, get_parent: Callable[[], str], cancellation: Cancellation) -> None:
        def inspect_parent() -> dict[str, Any]:
            parent = self._inspect_image(get_parent())
            if parent is None:
                raise EngineError(ReasonCode.ENGINE_ERROR, "the parent image was removed during the build")
            return parent

        archive = docker_layers.stream_image_archive(request, inspect_parent, cancellation)
        for reply in self.api.load_image(archive, quiet=False):  # type: ignore[no-untyped-call]
            cancellation.check()
            if "error" in reply:
                raise EngineError(ReasonCode.ENGINE_ERROR, f"the Docker engine refused the layer: {reply['error']}")
        if self._inspect_image(request.tag) is None:
            raise EngineError(ReasonCode.ENGINE_ERROR, "the Docker engine accepted the layer, but created no image")

    @_translate_errors()
    def import_image(self, archive: Path, tag: str, instructions: Sequence[str]) -> None:
        repository, _, version = tag.rpartition(":")
        reply = self.api.import_image_from_file(str(archive), repository, version, list(instructions))
        if self._inspect_image(tag) is None:
            raise EngineError(ReasonCode.ENGINE_ERROR, f"the Docker engine did not import {tag}\n{reply}", str(reply))

    @_translate_errors()
    def find_build_cache(self, step: re.Pattern[str]) -> list[str]:
        records = self.api.df().get("BuildCache") or []
        parents = {record["ID"]: record.get("Parents") or [record.get("Parent")] for record in records}
        pending = [record["ID"] for record in records if step.search(record["Description"]) and not record["InUse"]]
        # The parent entries hold on to the layers. BuildKit refuses to prune those that another build depends on.
        found: dict[str, None] = {}
        while pending:
            record_id = pending.pop()
            if record_id in parents and record_id not in found:
                found[record_id] = None
                pending += parents[record_id]
        return list(found)

    @_translate_errors()
    def remove_build_cache(self, ids: Sequence[str]) -> None:
        if ids:  # An empty filter would match every entry.
            self.api.prune_builds(filters={"id": "|".join(ids)}, all=True)  # type: ignore[arg-type]

    def inspect_image(self, reference: str) -> ImageDetails | None:
        image = self._inspect_image(reference)
        if image is None:
            return None
        config = image.get("Config") or {}
        variables = (entry.partition("=") for entry in config.get("Env") or ())
        return ImageDetails(
            id=image["Id"],
            architecture=normalize_architecture(image.get("Architecture")),
            digests=tuple(image.get("RepoDigests") or ()),
            environment={name: value for name, _, value in variables},
            labels=config.get("Labels") or {},
        )

    @_translate_errors()
    def _inspect_image(self, reference: str) -> dict[str, Any] | None:
        try:
            return dict(self.api.inspect_image(reference))  # type: ignore[no-untyped-call]
        except NotFound:
            return None

    @_translate_errors()
    def list_images(self, repository: str) -> list[ImageSummary]:
        return [_summarize_image(image) for image in self.api.images(repository)]

    @_translate_errors()
    def list_untagged_images(self, label: str) -> list[ImageSummary]:
        return [_summarize_image(image) for image in self.api.images(filters={"label": label, "dangling": True})]

    @_translate_errors()
    def tag_image(self, reference: str, tag: str) -> None:
        repository, _, version = tag.rpartition(":")
        self.api.tag(reference, repository, version)

    @_translate_errors()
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

    @_translate_errors()
    def create(self, name: str, request: ContainerRequest) -> None:
        host_config = self.api.create_host_config(
            init=request.init or None,
            device_requests=_device_requests(request),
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
        if request.gpus or request.memory:
            _require_settings_applied(request, self.api.inspect_container(name)["HostConfig"])

    @_translate_errors()
    def copy_in(self, name: str, directory: str, archive: bytes | BinaryIO) -> None:
        self.api.put_archive(name, directory, archive)

    @contextlib.contextmanager
    def attach(self, name: str) -> Iterator[Iterator[OutputChunk]]:
        with _translate_errors():
            chunks = self.api.attach(name, stream=True, demux=True)
        try:
            yield _translate_stream_errors(chunks)
        finally:
            with _translate_errors():
                chunks.close()

    @_translate_errors()
    def start(self, name: str) -> None:
        try:
            self.api.start(name)
        except APIError as error:
            detail = _describe(error)
            if "could not select device driver" in detail:
                raise NoGpuSupportError(_NAME, detail) from None
            if _GPU_FAILURE.search(detail):
                raise GpuStartError(_NAME, detail) from None
            raise ContainerStartError(_NAME, detail) from None

    @_translate_errors()
    def wait(self, name: str, timeout: int | None = None) -> ContainerExit:
        code = self.api.wait(name, timeout=timeout)["StatusCode"]
        return ContainerExit(code, self.api.inspect_container(name)["State"]["OOMKilled"])

    def kill(self, name: str) -> None:
        with contextlib.suppress(DockerException, OSError):
            self.api.kill(name)

    @_translate_errors()
    def read_logs(self, name: str, *, stderr: bool = True, tail: int | None = None) -> str:
        return self.api.logs(name, stderr=stderr, tail="all" if tail is None else tail).decode(errors="replace")

    @_translate_errors()
    def copy_out(self, name: str, path: str) -> Iterator[bytes] | None:
        try:
            chunks, _ = self.api.get_archive(name, path)
        except NotFound:
            return None
        return _translate_stream_errors(chunks)

    @_translate_errors()
    def commit(self, name: str) -> str:
        return str(self.api.commit(name)["Id"])

    @_translate_errors()
    def list_containers(self, label: str | None = None) -> list[ContainerSummary]:
        containers = self.api.containers(all=True, filters={"label": label} if label else None)
        return [_summarize_container(container) for container in containers]

    @_translate_errors()
    def remove_container(self, name: str) -> None:
        self.api.remove_container(name, force=True, v=True)

    def format_run_command(
        self, request: ContainerRequest, *, forwarded: Sequence[str] = (), stdin: bool = False, tty: bool = False
    ) -> list[str]:
        return docker_cli.format_run_command(request, forwarded=forwarded, stdin=stdin, tty=tty)

    @_translate_errors()
    def list_volumes(self) -> list[str]:
        return [volume["Name"] for volume in self.api.volumes()["Volumes"] or ()]

    @_translate_errors()
    def remove_volume(self, name: str) -> None:
        self.api.remove_volume(name)


def _describe(error: APIError) -> str:
    return str(error.explanation or error)


def _translate_stream_errors(stream: Iterable[T]) -> Iterator[T]:
    with _translate_errors():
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


def _device_requests(request: ContainerRequest) -> list[DeviceRequest] | None:
    """Return what `--gpus` sends. Without GPUs there must be no request, as an empty one can mean all of them."""
    if not request.gpus:
        return None
    if request.gpus == "all":
        return [DeviceRequest(count=-1, capabilities=[["gpu"]])]
    return [DeviceRequest(device_ids=list(request.gpus), capabilities=[["gpu"]])]


def _require_settings_applied(request: ContainerRequest, host_config: Mapping[str, Any]) -> None:
    """Docker drops a setting that it cannot apply, with a warning at most."""
    if request.gpus and not host_config.get("DeviceRequests"):
        raise EngineError(ReasonCode.GPU_UNUSABLE, "the engine dropped the request for GPUs; use Docker 19.03 or later")
    if request.memory and host_config.get("Memory") != request.memory:
        fix = "enable the kernel's memory cgroup, or remove the memory setting"
        raise EngineError(ReasonCode.UNSUPPORTED, f"the engine dropped the cell's memory limit; {fix}")


def _summarize_image(image: Mapping[str, Any]) -> ImageSummary:
    return ImageSummary(image["Id"], tuple(image["RepoTags"] or ()), image["Labels"] or {}, image["Created"])


def _summarize_container(container: Mapping[str, Any]) -> ContainerSummary:
    names = container["Names"] or [container["Id"]]
    return ContainerSummary(
        name=names[0].lstrip("/"),
        image_id=container["ImageID"],
        labels=container["Labels"] or {},
        volumes=frozenset(mount["Name"] for mount in container["Mounts"] or () if "Name" in mount),
        has_exited=container["State"] == "exited",
    )

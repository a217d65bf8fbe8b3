"""The connection to the Docker engine."""

import contextlib
import platform
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dlc_matrix.errors import HostError
from dlc_matrix.matrix.cell import Cell

if TYPE_CHECKING:
    from docker import APIClient

LABEL = "dlc-matrix"
# AWS's images call home from sitecustomize.py and .bashrc unless this is set.
NO_TELEMETRY = {"OPT_OUT_TRACKING": "true"}
_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}


def processor(name: str | None = None) -> str:
    """The matrix's word for a processor, from any tool's; this machine's by default."""
    name = (name or platform.machine()).lower()
    return _ALIASES.get(name, name)


def require_processor(cell: Cell, here: str) -> None:
    if (wanted := cell.settings.platform or processor()) != here:
        other = "choose a DLC for this one" if cell.spec else f'set platform = "{here}"'
        raise HostError(
            "wrong-processor", f"the cell is for {wanted}, and would run on {here}; use another host, or {other}"
        )


class Engine:
    def __init__(self) -> None:
        import docker  # slow, and `plan` has no use for it

        try:
            self.api: APIClient = docker.from_env(timeout=300, max_pool_size=64).api
            info = self.api.info()
        except (docker.errors.DockerException, OSError) as error:
            denied = "Permission denied" in str(error)
            fix = (
                "add your user to the docker group"
                if denied
                else "start Docker, set DOCKER_HOST, or use --runtime venv"
            )
            raise HostError("no-engine", f"no Docker engine answers; {fix}\n{error}") from None
        if info["OSType"] != "linux":
            raise HostError("no-engine", "the engine runs Windows containers; switch it to Linux containers")
        self.info: dict[str, Any] = info
        self.processor = processor(info["Architecture"])

    @property
    def is_local(self) -> bool:
        """Reached by a socket, though that may be mounted into the container that this runs in."""
        return self.api.base_url == "http+docker://localhost"

    @property
    def knows_nvidia(self) -> bool:
        """By its runtime or its devices. `--gpus` can work without either."""
        return "nvidia" in str([self.info.get("Runtimes"), self.info.get("DiscoveredDevices")])

    def inspect(self, reference: str) -> dict[str, Any] | None:
        from docker.errors import NotFound

        with engine_faults(), contextlib.suppress(NotFound):
            return dict(self.api.inspect_image(reference))  # type: ignore[no-untyped-call]
        return None

    def image_id(self, reference: str) -> str | None:
        image = self.inspect(reference)
        return str(image["Id"]) if image else None

    @contextlib.contextmanager
    def removing(self, container: str) -> Iterator[None]:
        """Remove it on every way out of the block. By name: a create that timed out may still have happened."""
        from docker.errors import DockerException

        try:
            yield
        finally:
            with contextlib.suppress(DockerException, OSError):
                self.api.remove_container(container, force=True, v=True)

    def kill(self, container: str) -> None:
        from docker.errors import DockerException

        with contextlib.suppress(DockerException, OSError):
            self.api.kill(container)


@contextlib.contextmanager
def engine_faults() -> Iterator[None]:
    """A call that the engine refuses or never answers is this host's problem."""
    from docker.errors import APIError, DockerException
    from requests import RequestException

    try:
        yield
    except APIError as error:
        code = "no-disk" if "no space left" in str(error).lower() else "engine-error"
        raise HostError(code, f"the Docker engine refused: {error.explanation or error}") from None
    except (DockerException, RequestException, ConnectionError) as error:
        raise HostError("no-engine", f"the Docker engine stopped answering; check that it runs\n{error}") from None

"""The errors that a container engine raises, whichever engine it is."""

from dlc_matrix.errors import HostError
from dlc_matrix.reasons import ReasonCode


class EngineError(HostError):
    """An engine operation failed. `detail` is the engine's own description of the failure."""

    def __init__(self, code: ReasonCode, message: str, detail: str = "") -> None:
        super().__init__(code, message)
        self.detail = detail


class EngineUnavailableError(EngineError):
    """The engine cannot be reached, or stopped responding."""

    def __init__(self, message: str) -> None:
        super().__init__(ReasonCode.NO_ENGINE, message)


class RequestRefusedError(EngineError):
    """The engine responded with an error."""

    def __init__(self, engine_name: str, detail: str) -> None:
        code = ReasonCode.NO_DISK if "no space left" in detail.lower() else ReasonCode.ENGINE_ERROR
        super().__init__(code, f"the {engine_name} engine refused: {detail}", detail)


class ContainerStartError(RequestRefusedError):
    """A container was created, but could not be started."""


class GpuStartError(ContainerStartError):
    """A container could not be started with the GPUs that it asked for."""


class NoGpuSupportError(GpuStartError):
    """The engine is not set up to give GPUs to containers at all."""


class RegistryError(EngineError):
    """A pull, a push or a lookup in a registry failed. `status` is the HTTP status, if there was one."""

    def __init__(self, detail: str, status: int | None = None) -> None:
        super().__init__(ReasonCode.NO_REGISTRY, detail, detail)
        self.status = status


class CredentialsError(RegistryError):
    """The login for a registry could not be read, for example because a credential helper failed."""

"""Gets a base image onto the engine."""

import re
from collections.abc import Callable

from dlc_matrix.engines.base import ContainerEngine
from dlc_matrix.engines.errors import CredentialsError, RegistryError
from dlc_matrix.errors import ALLOW_SUBSTITUTES, BuildError, CellError, HostError
from dlc_matrix.host.network import UNREACHABLE
from dlc_matrix.util.concurrency import Cancellation


class NoRegistry(HostError):
    """The one failure that allows a substitute: a mistyped or forbidden image must not quietly become Debian."""

    def __init__(self, reference: str, detail: str) -> None:
        super().__init__(
            "no-registry",
            f"no registry answers for {reference}; load or mirror that image, set base, "
            f"or {ALLOW_SUBSTITUTES} to build on Debian\n{detail}",
        )
        self.detail = detail


def pull(engine: ContainerEngine, reference: str, cancellation: Cancellation, log: Callable[[str], None]) -> None:
    try:
        engine.pull(reference, cancellation, log)
    except RegistryError as error:
        raise pull_failure(engine, reference, error) from None


def pull_failure(engine: ContainerEngine, reference: str, error: RegistryError) -> CellError:
    detail = error.detail
    if isinstance(error, CredentialsError):
        return _refused(engine, reference, detail)
    if "no space left" in detail.lower():
        return HostError("no-disk", f"the disk filled up while pulling {reference}; free some space\n{detail}")
    if UNREACHABLE.search(detail):
        return NoRegistry(reference, detail)
    if re.search("manifest unknown|not found|invalid reference|no matching manifest", detail):
        return BuildError(
            "no-such-base", f"there is no image {reference}; check its name, or the cuda and os that chose it\n{detail}"
        )
    return _refused(engine, reference, detail)


def _refused(engine: ContainerEngine, reference: str, detail: str) -> HostError:
    fix = f"check its name, and `{login_for(reference, engine.info.command)}`"
    return HostError("no-registry", f"could not pull {reference}; {fix}\n{detail}")


def login_for(reference: str, program: str) -> str:
    if ecr := re.match(r"\d{12}\.dkr\.ecr\.([a-z0-9-]+)\.[^/]+", reference):
        return f"aws ecr get-login-password --region {ecr[1]} | {program} login -u AWS --password-stdin {ecr[0]}"
    return f"{program} login"

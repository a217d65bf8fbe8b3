"""Gets a base image onto the engine."""

import re
from collections.abc import Callable

from dlc_matrix.errors import ALLOW_SUBSTITUTES, BuildError, CellError, HostError
from dlc_matrix.host.engine import Engine, engine_faults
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


def pull(engine: Engine, reference: str, cancellation: Cancellation, log: Callable[[str], None]) -> None:
    from docker.errors import APIError, DockerException

    with engine_faults():
        try:
            for entry in engine.api.pull(reference, stream=True, decode=True):
                cancellation.check()
                # A failure after the first byte is an entry in the stream, not an exception.
                if "error" in entry:
                    raise pull_failure(reference, entry["error"])
                if not entry.get("progressDetail"):
                    log(f"{entry.get('id', '')} {entry.get('status', '')}".strip())
        except APIError as error:
            raise pull_failure(reference, str(error.explanation)) from None
        except DockerException as error:  # the user's credential helper
            raise _refused(reference, str(error)) from None


def pull_failure(reference: str, detail: str) -> CellError:
    if "no space left" in detail.lower():
        return HostError("no-disk", f"the disk filled up while pulling {reference}; free some space\n{detail}")
    if UNREACHABLE.search(detail):
        return NoRegistry(reference, detail)
    if re.search("manifest unknown|not found|invalid reference|no matching manifest", detail):
        return BuildError(
            "no-such-base", f"there is no image {reference}; check its name, or the cuda and os that chose it\n{detail}"
        )
    return _refused(reference, detail)


def _refused(reference: str, detail: str) -> HostError:
    fix = f"check its name, and `{login_for(reference)}`"
    return HostError("no-registry", f"could not pull {reference}; {fix}\n{detail}")


def login_for(reference: str) -> str:
    if ecr := re.match(r"\d{12}\.dkr\.ecr\.([a-z0-9-]+)\.[^/]+", reference):
        return f"aws ecr get-login-password --region {ecr[1]} | docker login -u AWS --password-stdin {ecr[0]}"
    return "docker login"

"""Layers through the matrix's `registry`, under the tags that name their content."""

import contextlib
import re
from collections.abc import Callable

from dlc_matrix.errors import HostError
from dlc_matrix.host.engine import Engine, engine_faults
from dlc_matrix.images.bases import login_for, pull
from dlc_matrix.util.concurrency import Cancellation

_ABSENT = re.compile(r"manifest unknown|name unknown|not found|does not exist in the registry", re.I)


def remote_name(registry: str, tag: str, processor: str) -> str:
    """The lowest layers have one tag on every processor, and a registry may serve several."""
    return f"{registry}:{tag.partition(':')[2]}-{processor}"


class Registry:
    def __init__(self, repository: str, engine: Engine, cancellation: Cancellation) -> None:
        self._repository = repository
        self._engine = engine
        self._cancellation = cancellation

    def name_of(self, tag: str) -> str:
        return remote_name(self._repository, tag, self._engine.processor)

    def has(self, tag: str) -> bool:
        from docker.errors import APIError, DockerException

        with engine_faults():
            try:
                self._engine.api.inspect_distribution(self.name_of(tag))  # type: ignore[no-untyped-call]
            except APIError as error:
                if _ABSENT.search(str(error.explanation)) or error.status_code in (401, 403, 404):
                    return False  # some registries deny what they do not have yet; a push tells which it was
                raise self._failure("reach", str(error.explanation)) from None
            except DockerException as error:  # the user's credential helper
                raise self._failure("reach", str(error)) from None
        return True

    def pull(self, tag: str, log: Callable[[str], None]) -> None:
        pull(self._engine, self.name_of(tag), self._cancellation, log)
        repository, _, version = tag.partition(":")
        with engine_faults():
            self._engine.api.tag(self.name_of(tag), repository, version)
        self._untag(tag)

    def push(self, tag: str, log: Callable[[str], None]) -> None:
        from docker.errors import APIError, DockerException

        repository, _, version = self.name_of(tag).rpartition(":")
        with engine_faults():
            self._engine.api.tag(tag, repository, version)
            try:
                for entry in self._engine.api.push(repository, version, stream=True, decode=True):
                    self._cancellation.check()
                    if "error" in entry:
                        raise self._failure("push to", entry["error"])
                    if "status" in entry and not entry.get("progressDetail"):
                        log(f"{entry.get('id', '')} {entry['status']}".strip())
            except DockerException as error:
                raise self._failure(
                    "push to", str(error.explanation if isinstance(error, APIError) else error)
                ) from None
            finally:
                self._untag(tag)

    def _untag(self, tag: str) -> None:
        """A second name would keep the layers on the disk after `clean`."""
        from docker.errors import DockerException

        with contextlib.suppress(DockerException, OSError):
            self._engine.api.remove_image(self.name_of(tag), noprune=True)

    def _failure(self, verb: str, detail: str) -> HostError:
        fix = f"check its name, and `{login_for(self._repository)}`"
        return HostError("no-registry", f"could not {verb} the registry {self._repository}; {fix}\n{detail}")

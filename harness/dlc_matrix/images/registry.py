"""Layers through the matrix's `registry`, under the tags that name their content."""

import contextlib
import re
from collections.abc import Callable

from dlc_matrix.engines.base import ContainerEngine
from dlc_matrix.engines.errors import CredentialsError, EngineError, RegistryError
from dlc_matrix.errors import HostError
from dlc_matrix.images.bases import login_for, pull
from dlc_matrix.util.concurrency import Cancellation

_ABSENT = re.compile(r"manifest unknown|name unknown|not found|does not exist in the registry", re.I)


def remote_name(registry: str, tag: str, processor: str) -> str:
    """The lowest layers have one tag on every processor, and a registry may serve several."""
    return f"{registry}:{tag.partition(':')[2]}-{processor}"


class Registry:
    def __init__(self, repository: str, engine: ContainerEngine, cancellation: Cancellation) -> None:
        self._repository = repository
        self._engine = engine
        self._cancellation = cancellation

    def name_of(self, tag: str) -> str:
        return remote_name(self._repository, tag, self._engine.info.architecture)

    def has(self, tag: str) -> bool:
        try:
            self._engine.check_remote_image(self.name_of(tag))
        except CredentialsError as error:
            raise self._failure("reach", error.detail) from None
        except RegistryError as error:
            # Some registries deny access to what they do not have yet. A push will show which it was.
            if _ABSENT.search(error.detail) or error.status in (401, 403, 404):
                return False
            raise self._failure("reach", error.detail) from None
        return True

    def pull(self, tag: str, log: Callable[[str], None]) -> None:
        pull(self._engine, self.name_of(tag), self._cancellation, log)
        self._engine.tag_image(self.name_of(tag), tag)
        self._untag(tag)

    def push(self, tag: str, log: Callable[[str], None]) -> None:
        self._engine.tag_image(tag, self.name_of(tag))
        try:
            self._engine.push(self.name_of(tag), self._cancellation, log)
        except RegistryError as error:
            raise self._failure("push to", error.detail) from None
        finally:
            self._untag(tag)

    def _untag(self, tag: str) -> None:
        """Remove the remote name, which would otherwise keep the layers on disk after `clean`."""
        with contextlib.suppress(EngineError, OSError):
            self._engine.remove_image(self.name_of(tag), keep_parents=True)

    def _failure(self, verb: str, detail: str) -> HostError:
        fix = f"check its name, and `{login_for(self._repository, self._engine.info.command)}`"
        return HostError("no-registry", f"could not {verb} the registry {self._repository}; {fix}\n{detail}")

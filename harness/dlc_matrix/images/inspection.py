"""Looks inside an image."""

import contextlib
import json
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlc_matrix.errors import BuildError
from dlc_matrix.host.engine import LABEL, NO_TELEMETRY, Engine, engine_faults
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.files import cache_directory, write_atomically
from dlc_matrix.util.text import digest

_PROBE = Path(__file__).parents[1] / "incell/facts.py"
_SHELL = (
    "for python in python python3; do"
    ' if $python -c "import sys; sys.exit(sys.version_info < (3, 6))" 2>/dev/null; then exec $python -c "$0"; fi;'
    " done; echo there is no python or python3 of 3.6 or later on its PATH; exit 1"
)


@dataclass(frozen=True)
class Facts:
    id: str
    digests: list[str]  # as "repository@sha256:…", for an image that was pulled or pushed
    env: dict[str, str]
    labels: dict[str, str]
    os: str
    processor: str
    python: str
    executable: str
    distributions: dict[str, str]
    packages: dict[str, str]  # the same, and tensorflow-gpu as tensorflow too
    framework_cuda: dict[str, str | None]
    nvcc: str | None
    pip_complaints: list[str] | None  # None without pip
    folders: list[str]
    litter: list[str]


def facts_of(engine: Engine, reference: str, cancellation: Cancellation) -> Facts:
    """An image's id is a hash of its content, so each is probed once."""
    image = engine.inspect(reference)
    if image is None:
        raise BuildError("no-such-base", f"the image {reference} was removed during the run; run again")
    source = _PROBE.read_text(encoding="utf-8")
    cached = cache_directory("facts") / f"{digest(image['Id'], source)}.json"
    if not cached.exists():
        write_atomically(cached, json.dumps(_probe(engine, reference, image["Id"], source, cancellation)))
    config = image.get("Config") or {}
    env = {name: value for name, _, value in (entry.partition("=") for entry in config.get("Env") or ())}
    inside = json.loads(cached.read_text())
    return Facts(image["Id"], image.get("RepoDigests") or [], env, config.get("Labels") or {}, **inside)


def _probe(engine: Engine, reference: str, image_id: str, source: str, cancellation: Cancellation) -> Any:
    printed, ending = shell_output(engine, reference, image_id, [_SHELL, source], cancellation)
    with contextlib.suppress(ValueError, IndexError):
        return json.loads(printed.splitlines()[-1])
    raise _unusable(reference, ending.strip())


def shell_output(
    engine: Engine, reference: str, image_id: str, script: list[str], cancellation: Cancellation
) -> tuple[str, str]:
    """What a script, with its arguments, prints in the image; and the end of that with its errors."""
    from docker.errors import APIError
    from docker.types import LogConfig

    api, name = engine.api, f"{LABEL}-probe-{uuid.uuid4().hex[:8]}"
    with engine_faults(), engine.removing(name):
        api.create_container(
            image_id,
            entrypoint=["/bin/sh"],
            command=["-c", *script],
            name=name,
            user="0",
            working_dir="/",
            environment={**NO_TELEMETRY, "NVIDIA_VISIBLE_DEVICES": "void"},
            labels={f"{LABEL}.probe": reference},
            host_config=api.create_host_config(network_mode="none", log_config=LogConfig(type="json-file")),
        )
        try:
            api.start(name)
        except APIError as error:
            if "/bin/sh" not in str(error.explanation):
                raise
            raise _unusable(reference, "it has no /bin/sh") from None
        with cancellation.stopping(lambda: engine.kill(name)):
            api.wait(name)
        cancellation.check()
        return api.logs(name, stderr=False).decode(errors="replace"), api.logs(name, tail=10).decode(errors="replace")


def _unusable(reference: str, cause: str) -> BuildError:
    return BuildError("unusable-image", f"cannot test in {reference}; to put a Python on it, make it the base: {cause}")

"""Finds out what an image contains by running a script in it."""

import contextlib
import json
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlc_matrix.engines.base import ContainerEngine, temporary_container
from dlc_matrix.engines.errors import ContainerStartError
from dlc_matrix.engines.model import LABEL, ContainerRequest
from dlc_matrix.errors import BuildError
from dlc_matrix.host.network import NO_TELEMETRY
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.files import cache_directory, write_atomically
from dlc_matrix.util.text import digest

_PROBE = Path(__file__).parents[1] / "incell/facts.py"
_RUN_WITH_PYTHON = (
    "for python in python python3; do"
    ' if $python -c "import sys; sys.exit(sys.version_info < (3, 6))" 2>/dev/null; then exec $python -c "$0"; fi;'
    " done; echo there is no python or python3 of 3.6 or later on its PATH; exit 1"
)


@dataclass(frozen=True)
class ImageInfo:
    """What an image contains. The field names are stored in registries and hashed into tags, so do not rename them."""

    id: str
    content_id: str
    digests: list[str]  # as "repository@sha256:…", for an image that was pulled or pushed
    env: dict[str, str]
    labels: dict[str, str]
    os: str
    processor: str  # the architecture
    python: str
    executable: str
    distributions: dict[str, str]
    packages: dict[str, str]  # the same, with variants such as tensorflow-gpu also listed as tensorflow
    framework_cuda: dict[str, str | None]
    nvcc: str | None
    pip_complaints: list[str] | None  # the output of `pip check`, or None if there is no pip
    folders: list[str]  # the DLC directories that exist
    litter: list[str]  # files left over from the image's build


def probe_image(engine: ContainerEngine, reference: str, cancellation: Cancellation) -> ImageInfo:
    """Return what the image contains. The result is cached by a hash of the content."""
    image = engine.inspect_image(reference)
    if image is None:
        raise BuildError(
            ReasonCode.NO_SUCH_BASE, f"the image {reference} was removed during the run; run the command again"
        )
    source = _PROBE.read_text(encoding="utf-8")
    cached = cache_directory("facts") / f"{digest(image.content_id, source)}.json"
    if not cached.exists():
        write_atomically(cached, json.dumps(_run_probe(engine, reference, image.id, source, cancellation)))
    probed = json.loads(cached.read_text())
    return ImageInfo(
        image.id, image.content_id, list(image.digests), dict(image.environment), dict(image.labels), **probed
    )


def _run_probe(engine: ContainerEngine, reference: str, image_id: str, source: str, cancellation: Cancellation) -> Any:
    stdout, last_lines = run_shell_script(engine, reference, image_id, [_RUN_WITH_PYTHON, source], cancellation)
    with contextlib.suppress(ValueError, IndexError):
        return json.loads(stdout.splitlines()[-1])
    raise _make_unusable_error(reference, last_lines.strip())


def run_shell_script(
    engine: ContainerEngine, reference: str, image_id: str, script: list[str], cancellation: Cancellation
) -> tuple[str, str]:
    """Run a script, followed by its arguments, in the image. Return its stdout and the last lines of both streams."""
    name = f"{LABEL}-probe-{uuid.uuid4().hex[:8]}"
    request = ContainerRequest(
        image=image_id,
        entrypoint="/bin/sh",
        arguments=("-c", *script),
        user="0",
        working_directory="/",
        environment={**NO_TELEMETRY, "NVIDIA_VISIBLE_DEVICES": "void"},
        labels={f"{LABEL}.probe": reference},
        network=False,
        keep_logs=True,
    )
    with temporary_container(engine, name, request):
        try:
            engine.start(name)
        except ContainerStartError as error:
            if "/bin/sh" not in error.detail:
                raise
            raise _make_unusable_error(reference, "it has no /bin/sh") from None
        with cancellation.stopping(lambda: engine.kill(name)):
            engine.wait(name)
        cancellation.check()
        return engine.read_logs(name, stderr=False), engine.read_logs(name, tail=10)


def _make_unusable_error(reference: str, cause: str) -> BuildError:
    fix = "to install Python on it, set `base` instead of `image`"
    return BuildError(ReasonCode.UNUSABLE_IMAGE, f"cannot run tests in {reference}: {cause}; {fix}")

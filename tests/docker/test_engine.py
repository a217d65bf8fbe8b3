"""The behaviour that the rest of dlc-matrix expects of a ContainerEngine. It uses nothing but that interface."""

import io
import tarfile

import pytest

from dlc_matrix.engines.base import find_image_id, temporary_container
from dlc_matrix.engines.errors import ContainerStartError, RegistryError, RequestRefusedError
from dlc_matrix.engines.model import ContainerRequest
from dlc_matrix.runtimes.streams import pack_files
from dlc_matrix.util.concurrency import Cancellation


@pytest.fixture
def name(unique):
    return f"dlc-matrix-test-{unique}"


def test_a_container_takes_files_streams_its_output_and_returns_files(engine, base, name):
    script = "cat in.txt; echo $GREETING >&2; echo done > out.txt; exit 7"
    request = ContainerRequest(
        base, "/bin/sh", ("-c", script), working_directory="/tmp", environment={"GREETING": "hi"}, labels={name: "1"}
    )
    with temporary_container(engine, name, request):
        engine.copy_in(name, "/", pack_files({"in.txt": b"input"}, "/tmp"))
        [created] = engine.list_containers(name)
        assert (created.name, created.image_id, created.has_exited) == (name, find_image_id(engine, base), False)
        with engine.attach(name) as stream:
            engine.start(name)
            stdout, stderr = (b"".join(filter(None, chunks)) for chunks in zip(*stream, strict=True))
        assert (stdout, stderr, engine.wait(name).code) == (b"input", b"hi\n", 7)
        assert engine.list_containers(name)[0].has_exited
        with tarfile.open(fileobj=io.BytesIO(b"".join(engine.copy_out(name, "/tmp/out.txt")))) as archive:
            assert archive.extractfile("out.txt").read() == b"done\n"
        assert engine.copy_out(name, "/no-such-file") is None
        engine.kill(name)  # It has exited, which is not an error.

        image = engine.commit(name)
        try:
            assert [(found.id, found.tags) for found in engine.list_untagged_images(name)] == [(image, ())]
            assert engine.inspect_image(image).environment["GREETING"] == "hi"
        finally:
            engine.remove_image(image, keep_parents=True)
    assert engine.list_containers(name) == []
    assert engine.inspect_image(image) is None


def test_failures_are_raised_as_engine_errors(engine, base, name):
    with pytest.raises(RequestRefusedError):
        engine.remove_container(name)
    with (
        temporary_container(engine, name, ContainerRequest(base, "/no-such-program")),
        pytest.raises(ContainerStartError, match="/no-such-program"),
    ):
        engine.start(name)


def test_an_image_that_its_registry_lacks_is_a_registry_error(engine, registry):
    reference = f"{registry.address}/missing:tag"
    with pytest.raises(RegistryError):
        engine.check_remote_image(reference)
    with pytest.raises(RegistryError):
        engine.pull(reference, Cancellation(), print)

import pytest


@pytest.fixture(autouse=True)
def no_engine(tmp_path, monkeypatch):
    """Keep every test here away from Docker, from Podman and from the user's cache."""
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    monkeypatch.setenv("CONTAINER_HOST", f"unix://{tmp_path}/none.sock")
    monkeypatch.setenv("DLC_MATRIX_CACHE", str(tmp_path / "cache"))

import pytest


@pytest.fixture(autouse=True)
def no_engine(tmp_path, monkeypatch):
    """No test here can reach Docker, or the user's cache."""
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    monkeypatch.setenv("DLC_MATRIX_CACHE", str(tmp_path / "cache"))

import os

import pytest


@pytest.fixture(autouse=True)
def no_engine(tmp_path, monkeypatch):
    """No test here can reach Docker, or the user's cache."""
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    monkeypatch.setenv("DLC_MATRIX_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def only_this_index(index, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url)
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    for tool in ("pip", "pytest", "pytest-xdist", "setuptools"):
        index.add(tool, "1.0.0")

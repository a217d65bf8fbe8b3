import pytest

from oracle.environments import build_environments


def pytest_addoption(parser):
    parser.addoption("--suites", type=int, default=24, help="how many suites to generate")
    parser.addoption("--first-seed", type=int, default=0, help="the seed of the first suite")


@pytest.fixture(scope="session")
def pythons():
    """The Python of each environment in matrix.toml, by the name of its table."""
    return build_environments()

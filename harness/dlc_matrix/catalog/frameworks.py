"""Which Pythons and CUDA versions each framework release is built for."""

from dataclasses import dataclass
from functools import cache

from dlc_matrix.catalog.tables import minor_of, numbers, rows

FRAMEWORKS = ("torch", "tensorflow", "paddlepaddle")
DEFAULT_PYTHON = "3.12"
CPU = "cpu"


@dataclass(frozen=True)
class Release:
    minor: str
    python_min: str
    python_max: str
    cudas: tuple[str, ...]
    default_cuda: str

    def nearest_python(self, python: str) -> str:
        return sorted((self.python_min, minor_of(python), self.python_max), key=numbers)[1]

    def nearest_cuda(self, cuda: str) -> str:
        def rank(version: str) -> int:
            major, minor = numbers(version)[:2]
            return 100 * major + minor

        return min(self.cudas, key=lambda own: abs(rank(own) - rank(cuda)))


@cache
def releases(framework: str) -> dict[str, Release]:
    if framework == "paddlepaddle":
        return {}
    return {
        row["minor"]: Release(
            row["minor"],
            row["python_min"],
            row["python_max"],
            tuple(row["cuda"].split()),
            row["default_cuda"],
        )
        for row in rows(framework)
    }


def release_of(framework: str | None, version: str | None) -> Release | None:
    return releases(framework).get(minor_of(version)) if framework and version else None


def why_impossible(framework: str, version: str, python: str, cuda: str | None) -> str | None:
    """Why no such build was ever published, with the nearest that was. None for a release the tables lack."""
    release = release_of(framework, version)
    if release is None:
        return None
    if (nearest := release.nearest_python(python)) != minor_of(python):
        return (
            f"{framework} {version} has no wheel for Python {minor_of(python)} "
            f"(it has {release.python_min} to {release.python_max}); the nearest is Python {nearest}"
        )
    if cuda not in (None, CPU, *release.cudas):
        return (
            f"{framework} {version} has no build for CUDA {cuda} (it has {', '.join(release.cudas)}); "
            f"the nearest is CUDA {release.nearest_cuda(str(cuda))}"
        )
    return None

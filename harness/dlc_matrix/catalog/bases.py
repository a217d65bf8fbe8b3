"""Which image a cell is built on."""

from dlc_matrix.catalog.frameworks import nearest_version
from dlc_matrix.catalog.tables import minor_of, numbers, rows

DEFAULT_OS = "ubuntu22.04"
GLIBC = {
    "ubuntu16.04": "2.23",
    "ubuntu18.04": "2.27",
    "ubuntu20.04": "2.31",
    "ubuntu22.04": "2.35",
    "ubuntu24.04": "2.39",
    "debian12": "2.36",
    "amzn2023": "2.34",
}
# NVIDIA deleted every image older than this.
OLDEST_CUDA_IMAGE = (11, 0)
_PLAIN = {"debian12": "debian:12-slim", "amzn2023": "amazonlinux:2023"}


def _cuda_images(cuda: str) -> list[dict[str, str]]:
    """The images of this minor version: the patch asked for first, then the newest."""
    found = [row for row in rows("cuda_images") if minor_of(row["cuda"]) == minor_of(cuda)]
    return sorted(found, key=lambda row: (row["cuda"] == cuda, numbers(row["cuda"])), reverse=True)


def systems_for(cuda: str) -> list[str]:
    """The operating systems that NVIDIA has an image of for this CUDA; empty where the table does not know."""
    images = _cuda_images(cuda)
    # A row that comes from cog alone could name nothing but Ubuntu.
    unlisted = {"amzn2023"} if any(row["source"] == "cog" for row in images) else set()
    return sorted({name for row in images for name in row["os"].split()} & GLIBC.keys() | unlisted)


def nearest_cuda_image(cuda: str) -> str | None:
    """Return the nearest CUDA version that has an image, if this one is known to have none."""
    known = [minor_of(row["cuda"]) for row in rows("cuda_images")]
    if minor_of(cuda) in known or numbers(minor_of(cuda)) > max(map(numbers, known)):
        return None
    return nearest_version(cuda, known)


def default_os(cuda: str | None) -> str:
    systems = systems_for(cuda) if cuda else []
    return DEFAULT_OS if DEFAULT_OS in systems or not systems else systems[-1]


def base_image(cuda: str | None, os: str, toolkit: str | None, *, cudnn: bool) -> str:
    """With no `toolkit` this is NVIDIA's smallest image: torch wheels bring their own CUDA libraries.

    A patch that NVIDIA has deleted gives way to the newest of its minor version.
    """
    if cuda is None or (toolkit is None and numbers(cuda) < OLDEST_CUDA_IMAGE):
        return _PLAIN.get(os) or os.replace("ubuntu", "ubuntu:")
    cudnn = cudnn and toolkit is not None
    column = "cudnn_os" if cudnn and os.startswith("ubuntu") else "os"
    known = [row for row in _cuda_images(cuda) if os in row[column].split()]
    newer_than_table = cuda.count(".") == 2 and all(numbers(cuda) > numbers(row["cuda"]) for row in known)
    patch = cuda if newer_than_table else known[0]["cuda"] if known else f"{cuda}.0"
    token = (known[0]["cudnn_token"] if known else "cudnn") + "-" if cudnn else ""
    return f"nvidia/cuda:{patch}-{token}{toolkit or 'base'}-{os}"

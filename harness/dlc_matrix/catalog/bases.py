"""Which image a cell is built on."""

from dlc_matrix.catalog.tables import minor_of, numbers, rows

DEFAULT_OS = "ubuntu22.04"
GLIBC = {
    "ubuntu16.04": "2.23",
    "ubuntu18.04": "2.27",
    "ubuntu20.04": "2.31",
    "ubuntu22.04": "2.35",
    "ubuntu24.04": "2.39",
    "debian12": "2.36",
}
# NVIDIA deleted every image older than this.
OLDEST_CUDA_IMAGE = (11, 0)


def _cuda_images(cuda: str) -> list[dict[str, str]]:
    """The images for "11.8" or "11.8.0", newest patch first."""
    found = [row for row in rows("cuda_images") if cuda in (row["cuda"], minor_of(row["cuda"]))]
    return sorted(found, key=lambda row: numbers(row["cuda"]), reverse=True)


def systems_for(cuda: str) -> list[str]:
    """The operating systems that NVIDIA has an image of for this CUDA; empty where the table does not know."""
    return sorted({name for row in _cuda_images(cuda) for name in row["os"].split()} & GLIBC.keys())


def default_os(cuda: str | None) -> str:
    systems = systems_for(cuda) if cuda else []
    return DEFAULT_OS if DEFAULT_OS in systems or not systems else systems[-1]


def base_image(cuda: str | None, os: str, toolkit: str | None, *, cudnn: bool) -> str:
    """With no `toolkit` this is NVIDIA's smallest image: torch wheels bring their own CUDA libraries."""
    if cuda is None or (toolkit is None and numbers(cuda) < OLDEST_CUDA_IMAGE):
        return "debian:12-slim" if os == "debian12" else os.replace("ubuntu", "ubuntu:")
    cudnn = cudnn and toolkit is not None
    known = [row for row in _cuda_images(cuda) if os in row["cudnn_os" if cudnn else "os"].split()]
    patch = known[0]["cuda"] if known else f"{cuda}.0" if cuda.count(".") == 1 else cuda
    token = (known[0]["cudnn_token"] if known else "cudnn") + "-" if cudnn else ""
    return f"nvidia/cuda:{patch}-{token}{toolkit or 'base'}-{os}"

"""Which base images exist, and which of them has what a cell needs."""

from dataclasses import dataclass

from dlc_matrix.catalog.frameworks import DEFAULT_OS, GLIBC, Row, find_nearest_version
from dlc_matrix.catalog.tables import read_table, split_version, truncate_to_minor
from dlc_matrix.util.text import join_names

_IMAGES_WITHOUT_CUDA = {"debian12": "debian:12-slim", "amzn2023": "amazonlinux:2023"}


@dataclass(frozen=True)
class BaseNeeds:
    """What a cell needs from its base image."""

    os: str
    cuda: str | None = None  # With or without a patch number. None means that the cell does not use CUDA.
    toolkit: str | None = None  # "devel", "runtime", or None if the framework's wheels bring their own libraries.
    prefers_cudnn: bool = False  # Whether to use an image with cuDNN, if there is one.
    cudnn: str | None = None  # The version of cuDNN that the framework was compiled for, if it must be in the image.
    exact: bool = False  # Whether the image must have this minor version of CUDA, even if its cuDNN does not fit.


@dataclass(frozen=True)
class BaseImage:
    reference: str
    cuda: str | None = None  # The full CUDA version, if it is one of NVIDIA's images.


def get_plain_image(os: str) -> BaseImage:
    return BaseImage(_IMAGES_WITHOUT_CUDA.get(os) or os.replace("ubuntu", "ubuntu:"))


def find_base_image(needs: BaseNeeds) -> BaseImage | None:
    """Return the image to build on, or None if the tables show that no image has what is needed.

    If NVIDIA has deleted the requested patch release, the newest one of the same minor version is used.
    """
    if needs.cuda is None:
        return get_plain_image(needs.os)
    if _is_newer_than_table(needs.cuda):
        version = needs.cuda if needs.cuda.count(".") == 2 else f"{needs.cuda}.0"
        has_cudnn = needs.os.startswith("ubuntu")  # NVIDIA publishes no cuDNN images for Amazon Linux.
        guess = {"cuda": version, "cudnn_token": "cudnn", "cudnn_os": needs.os if has_cudnn else ""}
        images = [] if needs.os == "debian12" else [guess]
    else:
        images = [row for row in _list_images(needs.cuda) if needs.os in _list_systems(row)]
    if needs.toolkit is None:
        return _name_image(images[0], "base", needs.os) if images else get_plain_image(needs.os)
    with_cudnn = [row for row in images if _has_cudnn(row, needs)]
    if needs.cudnn and images and not (with_cudnn or needs.exact):
        with_cudnn = [row for row in _list_other_minors(needs.cuda) if _has_cudnn(row, needs)]
    if with_cudnn and (needs.cudnn or needs.prefers_cudnn):
        return _name_image(with_cudnn[0], f"{with_cudnn[0]['cudnn_token']}-{needs.toolkit}", needs.os)
    return _name_image(images[0], needs.toolkit, needs.os) if images and not needs.cudnn else None


def explain_missing_image(needs: BaseNeeds) -> str:
    """Explain why `find_base_image` found nothing."""
    cuda = truncate_to_minor(str(needs.cuda))
    if nearest := find_nearest_cuda_image(cuda):
        return f"NVIDIA has no image of CUDA {cuda} (the nearest is CUDA {nearest})"
    systems = list_cuda_systems(cuda)
    if systems and needs.os not in systems:
        return f"NVIDIA has no CUDA {cuda} image for {needs.os} (it has {join_names(systems)})"
    cudnn = f" with cuDNN {needs.cudnn} or a later {needs.cudnn.partition('.')[0]}.x" if needs.cudnn else ""
    return f"NVIDIA has no CUDA {cuda} image for {needs.os}{cudnn}"


def find_dockerfile_facts(cuda: str, os: str) -> Row | None:
    """Return what NVIDIA's Dockerfile says about this image, or about the closest one of the same minor version."""
    rows = [row for row in read_table("cuda_dockerfiles") if truncate_to_minor(row["cuda"]) == truncate_to_minor(cuda)]
    return max(
        rows, key=lambda row: (row["cuda"] == cuda, os in row["os"].split(), split_version(row["cuda"])), default=None
    )


def list_cuda_systems(cuda: str) -> list[str]:
    """Return the operating systems that NVIDIA has an image of for this CUDA version, or nothing if it is unknown."""
    return sorted({name for row in _list_images(cuda) for name in _list_systems(row)})


def find_nearest_cuda_image(cuda: str) -> str | None:
    """Return the nearest CUDA version that has an image, if this one is known to have none."""
    known = [truncate_to_minor(row["cuda"]) for row in read_table("cuda_images")]
    if truncate_to_minor(cuda) in known or _is_newer_than_table(truncate_to_minor(cuda)):
        return None
    return find_nearest_version(cuda, known)


def choose_default_os(cuda: str | None) -> str:
    systems = list_cuda_systems(cuda) if cuda else []
    return DEFAULT_OS if DEFAULT_OS in systems or not systems else systems[-1]


def _name_image(row: Row, flavor: str, os: str) -> BaseImage:
    return BaseImage(f"nvidia/cuda:{row['cuda']}-{flavor}-{os}", row["cuda"])


def _list_images(cuda: str) -> list[Row]:
    """Return the images of this minor version. The requested patch release comes first, and then the newest."""
    found = [row for row in read_table("cuda_images") if truncate_to_minor(row["cuda"]) == truncate_to_minor(cuda)]
    return sorted(found, key=lambda row: (row["cuda"] == cuda, split_version(row["cuda"])), reverse=True)


def _list_other_minors(cuda: str) -> list[Row]:
    """Return the images of the same major version, whose libraries have the same names. The nearest comes first."""
    major, minor = split_version(cuda)[:2]
    found = [row for row in reversed(read_table("cuda_images")) if split_version(row["cuda"])[0] == major]
    return sorted(found, key=lambda row: abs(split_version(row["cuda"])[1] - minor))


def _list_systems(row: Row) -> set[str]:
    # The source "cog" lists only Ubuntu images, so an Amazon Linux image is assumed to exist too.
    unlisted = {"amzn2023"} if row["source"] == "cog" else set()
    return (set(row["os"].split()) | unlisted) & GLIBC.keys()


def _is_newer_than_table(cuda: str) -> bool:
    """Return whether NVIDIA may have published this version since the table was written."""
    version, newest = split_version(cuda), split_version(read_table("cuda_images")[-1]["cuda"])
    if version[:2] > newest[:2]:
        return True
    # Only the newest major version still gets patch releases.
    patches = [split_version(row["cuda"]) for row in _list_images(cuda)]
    return version[0] == newest[0] and bool(patches) and version > max(patches)


def _has_cudnn(row: Row, needs: BaseNeeds) -> bool:
    """TensorFlow requires the major version of cuDNN that it was compiled for, and the same or a later minor one."""
    if needs.os not in row["cudnn_os"].split():
        return False
    facts = find_dockerfile_facts(row["cuda"], needs.os)
    if not (needs.cudnn and facts and facts["cudnn"]):
        return True
    present, wanted = split_version(facts["cudnn"]), split_version(needs.cudnn)
    return present[0] == wanted[0] and present >= wanted

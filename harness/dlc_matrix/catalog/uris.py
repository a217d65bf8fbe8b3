"""Parses the URI of a Deep Learning Container (DLC). Nothing is inferred, so a part that the URI omits is None."""

import re
from dataclasses import dataclass

_REFERENCE = re.compile(
    r"(?:\w+://)?(?:(?P<registry>[\w.:-]+)/(?:[\w.-]+/)*)?(?P<repository>[a-z0-9][a-z0-9._-]*)"
    r"(?::(?P<tag>\w[\w.-]*))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
# This includes the FIPS and dual-stack names.
ECR_HOST = re.compile(r"(?P<account>\d{12})\.dkr[.-]ecr(?:-fips)?\.(?P<region>[a-z0-9-]+)\..+")
_REPOSITORY = re.compile(
    r"(?:(?P<vendor>huggingface|stabilityai)-)?(?P<framework>[a-z0-9]+)(?:-(?P<before>trcomp|tgi|omni))?"
    r"(?:-(?P<job>training|inference))?(?:-(?P<after>neuronx?|eia|graviton|arm64|habana|cpu))?"
)
_TAG = re.compile(
    r"(?P<version>\d+\.\d+(?:\.\d+)?)"
    r"(?:-transformers(?P<transformers>\d+\.\d+(?:\.\d+)?)|-(?!py\d|cu\d)[a-z]+\d+\.[\d.]+)?"
    r"(?:-(?P<device>cpu|gpu|neuronx?|hpu))?(?:-py(?P<python>\d{1,3}))?"
    r"(?:-cu(?P<cuda>\d{2,3})|-(?:sdk|synapseai)[\d.]+)?(?:-(?P<os>ubuntu\d\d\.\d\d|amzn\d+))?"
    r"(?:-(?P<platform>sagemaker(?:-lite|-full)?|ec2|e3))?(?:-example)?(?:-pr-\d+)?"
    r"(?:-v(?P<release>\d+)(?:\.\d+)?)?(?:-(?P<day>\d{4}-\d\d-\d\d)(?:-\d\d-\d\d-\d\d)?)?"
)
EXAMPLE = "huggingface-pytorch-training:2.1.0-transformers4.36.0-gpu-py310-cu121-ubuntu20.04"
_PACKAGES = {"pytorch": "torch", "tensorflow": "tensorflow"}


class InvalidDlcError(ValueError):
    """The text does not name a usable DLC. The message gives the cause and the fix."""


@dataclass(frozen=True)
class Uri:
    """The parts of a DLC's URI."""

    repository: str
    framework: str
    account: str | None = None
    region: str | None = None
    tag: str | None = None
    digest: str | None = None
    vendor: str | None = None
    job: str | None = None
    variant: str | None = None
    framework_version: str | None = None
    transformers: str | None = None
    device: str | None = None
    python: str | None = None
    cuda: str | None = None
    os: str | None = None
    platform: str | None = None
    release: str | None = None
    day: str | None = None

    @property
    def package(self) -> str | None:
        """The framework's name on the package index."""
        return _PACKAGES.get(self.framework)


def parse_uri(text: str) -> Uri:
    reference = _REFERENCE.fullmatch(text.strip())
    if not reference:
        raise InvalidDlcError(f'"{text}" is not an image\'s name; a DLC looks like "{EXAMPLE}"')
    repository, tag = reference["repository"], reference["tag"]
    if not (tag or reference["digest"]):
        raise InvalidDlcError(f'"{text}" has no tag; a DLC looks like "{EXAMPLE}"')
    name = _REPOSITORY.fullmatch(repository)
    if not name:
        raise InvalidDlcError(f'"{repository}" is not the name of a DLC repository, such as "pytorch-training"')
    ecr = ECR_HOST.fullmatch(reference["registry"] or "")
    return Uri(
        repository,
        name["framework"],
        account=ecr["account"] if ecr else None,
        region=ecr["region"] if ecr else None,
        tag=tag,
        digest=reference["digest"],
        vendor=name["vendor"],
        job=name["job"],
        variant=name["before"] or name["after"],
        **(_parse_tag(repository, tag) if tag else {}),
    )


def _parse_tag(repository: str, tag: str) -> dict[str, str | None]:
    parts = _TAG.fullmatch(tag)
    # Only the tags of the Amazon Linux repository may omit the device or the Python version.
    amazon_linux = parts and repository == "pytorch" and parts["os"] and (parts["cuda"] or parts["device"])
    if not (parts and ((parts["device"] and parts["python"]) or amazon_linux)):
        raise InvalidDlcError(
            f'the tag "{tag}" does not follow the DLC grammar, VERSION[-transformersVERSION]-DEVICE-pyNN[-cuNNN][-OS], '
            f'as in "{EXAMPLE}"'
        )
    python, cuda = parts["python"], parts["cuda"]
    return {
        "framework_version": parts["version"],
        "python": python and f"{python[0]}.{python[1:]}".rstrip("."),
        "cuda": cuda and f"{cuda[:-1]}.{cuda[-1]}",
        **{key: parts[key] for key in ("transformers", "device", "os", "platform", "release", "day")},
    }

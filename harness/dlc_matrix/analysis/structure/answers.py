"""What the modules of this package share in wording a diagnosis."""

from dlc_matrix.results.model import Confidence

# The kind of a diagnosis that can say only which exception was raised, and where.
UNRECOGNISED = "exception"


def list_packages(*names: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, names)))


def rate(*, certain: bool) -> Confidence:
    return Confidence.CERTAIN if certain else Confidence.LIKELY


def abbreviate(text: str, length: int = 200) -> str:
    text = text.strip().rstrip(".")
    return text if len(text) <= length else text[: length - 6].rpartition(" ")[0] + " [...]"

"""A way in which what ran differs from what the matrix asked for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Deviation:
    kind: str  # "base", "cuda", "gpus", or a check of `verify`
    wanted: str
    got: str

    def __str__(self) -> str:
        return f"{self.kind}: wanted {self.wanted}, got {self.got}"

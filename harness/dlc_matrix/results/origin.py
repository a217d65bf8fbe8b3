"""What a run was of: enough to repeat a part of it, and to tell whether two runs belong together."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Origin:
    file: str = "matrix.toml"  # as typed
    runtime: str | None = None  # if one was asked for
    pytest_args: tuple[str, ...] = ()
    strict: bool = False
    shard: str | None = None
    planned: tuple[str, ...] = ()  # the cells of all the shards
    # Hashes. The lock's are of each answer by its question, since a run may add to a lock and leave the rest.
    code: str | None = None
    matrix: str | None = None
    lock: Mapping[str, str] = field(default_factory=dict)
    replacements: tuple[str, ...] = ()  # the arguments of --with

    def differs_from(self, other: "Origin") -> str | None:
        """In what, if the results of the two must not be shown as one."""
        if set(self.replacements) != set(other.replacements):
            return "--with arguments"
        if any(other.lock.get(question, answer) != answer for question, answer in self.lock.items()):
            return "locks"
        hashes = {"matrix files": (self.matrix, other.matrix), "code": (self.code, other.code)}
        return next((name for name, (one, two) in hashes.items() if one and two and one != two), None)


def read_origin(stored: dict[str, Any]) -> Origin:
    known = {key: value for key, value in stored.items() if key in Origin.__dataclass_fields__}
    known.setdefault("replacements", ())
    lists = {key: tuple(map(str, known[key])) for key in ("pytest_args", "planned", "replacements")}
    return Origin(**{**known, **lists})

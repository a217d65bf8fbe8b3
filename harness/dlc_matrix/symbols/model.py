"""A symbol, and what one release says about it."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum

from dlc_matrix.errors import UsageError

# No package defines this name. Looking it up shows how a module or class treats the names that it does not list.
MADE_UP_NAME = "zq_made_up_name"
_MAX_LENGTH = 300


@dataclass(frozen=True)
class Symbol:
    """A dotted path as users import it, or a keyword of the callable at that path."""

    path: str
    keyword: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Symbol":
        if len(text) > _MAX_LENGTH:
            raise UsageError(f"a symbol has at most {_MAX_LENGTH} characters, and this one has {len(text)}")
        found = re.fullmatch(r"([\w.]+)(?:\(\s*(\w+)\s*=\s*\))?", text.strip())
        if not found or not all(part.isidentifier() for part in [*found[1].split("."), found[2] or "_"]):
            raise UsageError(
                f'"{text}" is not a symbol; write a dotted path such as transformers.AdamW, '
                "or one keyword of a callable such as 'transformers.Trainer(tokenizer=)'"
            )
        return cls(found[1], found[2])

    def __str__(self) -> str:
        return f"{self.path}({self.keyword}=)" if self.keyword else self.path

    def with_made_up_name(self) -> "Symbol":
        """Return a sibling of this symbol that cannot exist."""
        if self.keyword:
            return replace(self, keyword=MADE_UP_NAME)
        return Symbol(".".join([*self.path.split(".")[:-1], MADE_UP_NAME]))


class State(StrEnum):
    PRESENT = "present"
    ABSENT = "absent"
    # The source does not define it, but also creates names that cannot be listed. The neighbouring releases decide.
    UNLISTED = "unlisted"
    UNKNOWN = "unknown"


class Doubt(StrEnum):
    """A way in which a module or class can have names that its source does not define."""

    COMPILED = "compiled"
    GLOBALS = "globals"  # A module writes to its own namespace.
    LAZY = "lazy"  # It has `__getattr__`, a computed table or an import hook.
    SETATTR = "setattr"  # A class sets attributes whose names it computes.
    PATCHED = "patched"  # Code outside a class changes it.
    FOREIGN = "foreign"  # Some of its names come from another package.


@dataclass(frozen=True)
class Finding:
    state: State
    reason: str = ""  # Why it is unlisted or unknown.
    doubts: frozenset[Doubt] = frozenset()  # Everything that could provide an unlisted name.
    from_stub: bool = False  # The answer rests on a type stub.
    # Only the likeliest of several hundred files were read, so a full reading could still find the name.
    skimmed: bool = False

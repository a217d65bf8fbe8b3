"""Output for GitHub Actions: the step summary and workflow commands.

GitHub's runner looks for workflow commands in every line that a step prints, so other output must be escaped.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, cast

# The runner obeys `::name::` after any leading whitespace, and `##[name]` anywhere in a line.
_WORKFLOW_COMMAND = re.compile(r"(?:^|(?<=[\r\n]))[^\S\r\n]*:(?=:)|##(?=\[)")


def add_to_summary(markdown: str) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(path).open("a", encoding="utf-8", errors="replace") as file:
            file.write(markdown)


def find_workspace() -> Path:
    return Path(os.environ.get("GITHUB_WORKSPACE") or Path.cwd()).resolve()


@contextlib.contextmanager
def escape_workflow_commands() -> Iterator[None]:
    """On GitHub Actions, keep printed text, such as a test's output, from acting as a workflow command.

    Each line is escaped as it is written, because `stop-commands` would race between stdout and stderr.
    """
    with contextlib.ExitStack() as stack:
        if os.environ.get("GITHUB_ACTIONS") == "true":
            stack.enter_context(contextlib.redirect_stdout(cast(TextIO, _EscapingStream(sys.stdout))))
            stack.enter_context(contextlib.redirect_stderr(cast(TextIO, _EscapingStream(sys.stderr))))
        yield


def print_workflow_command(line: str) -> None:
    """Print a line that the runner should obey, without escaping it."""
    print(line, file=sys.stdout.stream if isinstance(sys.stdout, _EscapingStream) else sys.stdout)


class _EscapingStream:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(_WORKFLOW_COMMAND.sub(r"\g<0> ", text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

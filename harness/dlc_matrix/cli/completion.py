"""Shell completion. Each shell's script passes the words typed so far to the hidden command `__complete`."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from dlc_matrix.cli.arguments import build_parser
from dlc_matrix.cli.commands import COMMANDS
from dlc_matrix.cli.options import DEFAULT_MATRIX
from dlc_matrix.errors import UsageError

SCRIPTS = {
    "bash": """\
_dlc_matrix() {
    mapfile -t COMPREPLY < <(dlc-matrix __complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _dlc_matrix dlc-matrix
""",
    "zsh": """\
_dlc_matrix() {
    local -a found=(${(f)"$(dlc-matrix __complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    if (( $#found )); then compadd -a found; else _files; fi
}
compdef _dlc_matrix dlc-matrix
""",
    "fish": """\
function __dlc_matrix
    dlc-matrix __complete (commandline -opc)[2..] (commandline -ct | string collect -a) 2>/dev/null
end
complete -c dlc-matrix -a '(__dlc_matrix)'
""",
}


def list_completions(argv: Sequence[str]) -> list[str]:
    """Complete the last word. If the list is empty, the shell completes file names."""
    *before, current = argv or [""]
    return [word for word in _list_candidates(before, current) if word.startswith(current)]


def _list_candidates(before: list[str], current: str) -> list[str]:
    if not before:
        return list(COMMANDS)
    command, previous = before[0], before[-1]
    if command not in COMMANDS or "--" in before:
        return []
    parser = build_parser(command)
    usage = " ".join(parser.format_help().split())
    if current.startswith("-"):
        return sorted(set(re.findall(r"(?<= )--[a-z][a-z-]+", usage)))
    # The help shows an option's value as {its,choices} or as a placeholder in capitals.
    if previous.startswith("-") and (value := re.search(rf" {re.escape(previous)} (?:{{(\S+)}}|[A-Z]+\b)", usage)):
        return value[1].split(",") if value[1] else []
    if command == "completion":
        return list(SCRIPTS)
    if parser.get_default("cells") is None:
        return []
    files = [before[index + 1] for index, word in enumerate(before[:-1]) if word in ("-f", "--file")]
    return _list_cells(Path(files[-1]) if files else DEFAULT_MATRIX)


def _list_cells(file: Path) -> list[str]:
    from dlc_matrix.locking.resolver import UpdatePolicy
    from dlc_matrix.matrix.selection import Selection
    from dlc_matrix.util.concurrency import Cancellation
    from dlc_matrix.workflows.project import Project

    with contextlib.suppress(UsageError):
        cells = Project(file, Cancellation()).plan(Selection(everything=True), UpdatePolicy.NOTHING).cells
        return list(dict.fromkeys([*(name for cell in cells for name in cell.names), *(cell.id for cell in cells)]))
    return []

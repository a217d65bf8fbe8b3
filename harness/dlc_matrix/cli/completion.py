"""Shell completion. Each shell's script hands the words so far back to the command."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from dlc_matrix.cli.arguments import COMMANDS, WITHOUT_CELLS, command_parser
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


def completions(words: Sequence[str]) -> list[str]:
    """The last word is the one being typed. None leaves it to the shell's file names."""
    *before, current = words or [""]
    return [word for word in _candidates(before, current) if word.startswith(current)]


def _candidates(before: list[str], current: str) -> list[str]:
    if not before:
        return list(COMMANDS)
    if before[0] not in COMMANDS or "--" in before:
        return []
    usage = " ".join(command_parser(before[0]).format_help().split())
    if current.startswith("-"):
        return sorted(set(re.findall(r"(?<= )--[a-z][a-z-]+", usage)))
    if takes := before[-1].startswith("-") and re.search(rf" {re.escape(before[-1])} (?:{{(\S+)}}|[A-Z]+\b)", usage):
        return takes[1].split(",") if takes[1] else []
    if before[0] == "completion":
        return list(SCRIPTS)
    named = [before[n + 1] for n, word in enumerate(before[:-1]) if word in ("-f", "--file")]
    return [] if before[0] in WITHOUT_CELLS else _cells(Path(named[-1] if named else "matrix.toml"))


def _cells(file: Path) -> list[str]:
    from dlc_matrix.locking.resolver import UpdatePolicy
    from dlc_matrix.matrix.selection import Selection
    from dlc_matrix.util.concurrency import Cancellation
    from dlc_matrix.workflows.project import Project

    with contextlib.suppress(UsageError):
        cells = Project(file, Cancellation()).plan(Selection(everything=True), UpdatePolicy.NOTHING).cells
        return list(dict.fromkeys([*(name for cell in cells for name in cell.names), *(cell.id for cell in cells)]))
    return []

"""Writes the parts of the reference that come from the code: the schema, and the tables of keys, commands and flags."""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

from dlc_matrix.cli.arguments import build_parser
from dlc_matrix.cli.commands import COMMANDS
from dlc_matrix.matrix.axes import AXES, AXIS_GROUPS
from dlc_matrix.matrix.keys import TableKey
from dlc_matrix.matrix.schema import build_schema
from dlc_matrix.matrix.settings import SETTINGS
from dlc_matrix.reasons import ReasonCode

TOP = Path(__file__).parents[1]
PAGES = {
    "init": "init.md",
    "doctor": "#doctor",
    "plan": "#plan",
    "lock": "../explanation/locking.md",
    "build": "#build",
    "run": "#run",
    "report": "#report",
    "history": "history.md",
    "explain": "diagnosis.md",
    "api": "../how-to/find-a-name.md",
    "bisect": "../how-to/bisect.md",
    "support": "../how-to/find-supported-versions.md",
    "command": "../how-to/reproduce.md#run-the-cell-with-plain-docker",
    "shell": "../how-to/reproduce.md#open-a-shell-in-the-cell",
    "manifests": "../how-to/kubernetes.md#3-review-the-jobs",
    "spec": "../how-to/test-a-dlc.md",
    "verify": "dlc.md#verify",
    "clean": "#clean",
    "completion": "#completion",
}


def table(*rows: list[str]) -> str:
    lines = ["| " + " | ".join(text.replace("|", "\\|") for text in row) + " |\n" for row in rows]
    return "".join([lines[0], "|---" * len(rows[0]) + "|\n", *lines[1:]])


def usage(action: argparse.Action) -> str:
    value = "|".join(action.choices) if action.choices else action.metavar or action.dest.upper()
    if action.option_strings:
        flags = ", ".join(action.option_strings)
        return flags if action.nargs == 0 else f"{flags} {value}"
    return {"*": f"[{value}…]", "+": f"{value}…"}.get(action.nargs, value)


def commands() -> str:
    rows = []
    for name, info in COMMANDS.items():
        needed = [usage(one) for one in build_parser(name)._actions if one.required or not one.option_strings]
        if info.takes_pytest_args:
            needed.append("[-- PYTEST-ARGS]")
        line = "`" + " ".join([name, *needed]) + "`"
        rows.append([f"[{line}]({PAGES[name]})" if name in PAGES else line, info.summary])
    return table(["Command", "Use it to"], *rows)


def options() -> str:
    takers = defaultdict(list)
    for name in COMMANDS:
        for action in build_parser(name)._actions:
            if action.option_strings and action.dest != "help":
                takers[action.option_strings[-1], usage(action), action.help].append(f"`{name}`")
    rows = ([f"`{flag}`", ", ".join(names), about] for (_, flag, about), names in sorted(takers.items()))
    return table(["Option", "Commands", "Meaning"], *rows)


def key_tables() -> dict[str, str]:
    """Return the tables of matrix keys by name. A runtime's table of settings is listed under its own name."""
    groups = defaultdict(dict)
    for name, key in {**AXES, **AXIS_GROUPS, **SETTINGS}.items():
        groups[key.manual_table][name] = key
        if isinstance(key, TableKey):
            groups[name] = key.keys
    return {
        group: table(
            ["Axis" if group == "axes" else "Setting", "Default", "Meaning"],
            *([f"`{name}`", key.default_help, key.help] for name, key in keys.items()),
        )
        for group, keys in groups.items()
    }


def reason_codes() -> str:
    rows = ([f"`{code}`", f"`{code.status}`", code.description] for code in ReasonCode)
    return table(["`reason.code`", "Status", "Meaning"], *rows)


def fresh_files() -> dict[Path, str]:
    parts = {"commands": commands(), "options": options(), "reasons": reason_codes(), **key_tables()}
    marked = re.compile(r"(<!-- generated: (\w+) -->\n).*?(?=<!-- end -->)", re.S)
    files = {
        page: marked.sub(lambda found: f"{found[1]}\n{parts[found[2]]}\n", page.read_text(encoding="utf-8"))
        for page in sorted(TOP.glob("docs/**/*.md"))
    }
    return {**files, TOP / "matrix.schema.json": json.dumps(build_schema(), indent=2) + "\n"}


if __name__ == "__main__":
    for path, text in fresh_files().items():
        path.write_text(text, encoding="utf-8")

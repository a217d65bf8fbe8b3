"""A command imports only what it needs, because importing is most of the time that a short command takes."""

import subprocess
import sys

import pytest

SLOW = {"docker", "filelock", "requests", "rich", "dlc_matrix.analysis.structure.reader", "dlc_matrix.symbols"}


@pytest.mark.parametrize(
    ("command", "unneeded"), [("plan", {"dlc_matrix.analysis", "dlc_matrix.reports"}), ("run", ())]
)
def test_slow_modules_are_imported_on_first_use(command, unneeded):
    script = f"import sys, dlc_matrix.cli.main, dlc_matrix.cli.commands.{command}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert SLOW.union(unneeded).intersection(imported) == set()

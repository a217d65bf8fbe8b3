"""The plugin that lets a path on the command line narrow the matrix's `tests` instead of adding to them."""

import os
from typing import List, Sequence

import pytest

from .protocol import load_plugin_job


class _Selection:
    def pytest_addoption(self, parser: "pytest.Parser") -> None:
        self._parser = parser

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: "pytest.Config") -> None:
        """By now the parser knows the options of every plugin and conftest.py, so it can tell a value from a path."""
        job = load_plugin_job()
        entries, chosen = self._positional(job.tests), self._positional(job.command_line_args)
        # The command line comes last. If pytest read it differently in context, leave its arguments unchanged.
        if not chosen or config.args[-len(chosen) :] != chosen:
            return
        if any(_is_inside(path, entry, config.getoption("pyargs")) for path in chosen for entry in entries):
            others = config.args[: -len(chosen)]
            for entry in entries:
                if entry in others:  # an old xdist hands its workers the list that is already narrowed
                    others.remove(entry)
            config.args[:] = others + chosen

    def _positional(self, arguments: Sequence[str]) -> List[str]:
        try:
            known, unknown = self._parser.parse_known_and_unknown_args(list(arguments))
        except pytest.UsageError:  # these arguments are complete only together with the others
            return []
        # An older pytest leaves the paths that follow an option among the unknown arguments.
        return [*known.file_or_dir, *unknown]


# The hooks are methods so that the first can hand the parser to the second.
_selection = _Selection()
pytest_addoption, pytest_configure = _selection.pytest_addoption, _selection.pytest_configure


def _is_inside(argument: str, entry: str, modules: bool) -> bool:
    """Return whether `entry` selects everything that `argument` does. Each is a path or a node id."""
    path, _, name = argument.partition("::")
    entry_path, _, entry_name = entry.partition("::")
    if entry_name and not (name == entry_name or name.startswith((entry_name + "::", entry_name + "["))):
        return False
    if modules and (path + ".").startswith(entry_path + "."):
        return True
    parent = os.path.abspath(entry_path)
    return os.path.commonpath([os.path.abspath(path), parent]) == parent

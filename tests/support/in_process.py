"""Runs the command line inside the test process, which saves starting Python and importing the package each time."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
from unittest import mock

from dlc_matrix.cli.main import main

# The functions that are cached in these packages describe the machine, which tests change through the environment.
PACKAGES_THAT_INSPECT_THE_MACHINE = ("dlc_matrix.host.", "dlc_matrix.engines.", "dlc_matrix.images.")


def run_in_process(arguments, cwd, env):
    """Like `subprocess.run` for the dlc-matrix command. `env` holds additions to the current environment."""
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    _clear_caches()
    with (
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        mock.patch.dict(os.environ, {name: os.fspath(value) for name, value in env.items()}),
        mock.patch.object(tempfile, "tempdir", None),  # so that TMPDIR is read again
    ):
        try:
            code = main([os.fspath(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code or 0
    return subprocess.CompletedProcess(arguments, code, _read(stdout), _read(stderr))


def _read(stream):
    stream.seek(0)
    return stream.read()


def _clear_caches():
    for name, module in list(sys.modules.items()):
        if name.startswith(PACKAGES_THAT_INSPECT_THE_MACHINE):
            for value in vars(module).values():
                if getattr(value, "__module__", None) == name and hasattr(value, "cache_clear"):
                    value.cache_clear()

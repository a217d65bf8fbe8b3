"""Runs Python commands in forks of a process that has imported pytest, which saves most of the time of a small suite.

This is a script for the Python of an environment, back to 3.6. It reads a request from each line of its input, and
answers with the exit code. If a command starts `python -m pytest`, as the cell's entry script does, that is a fork too.
"""

import atexit
import contextlib
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback

import coverage  # noqa: F401
import pytest

LONGEST_RUN = 150  # seconds, after which a command is taken to hang
SYSTEM_PATH = sys.path[1:]
PLAIN_POPEN = subprocess.Popen


def become_python(arguments, env):
    """Do what a new interpreter would do with these arguments, and exit."""
    os.closerange(3, 256)  # Popen waits until its pipe for errors is closed
    gc.enable()
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    for name in [name for name in sys.modules if name.startswith("dlc_matrix_incell")]:
        del sys.modules[name]
    sys.path[:] = [*filter(None, env.get("PYTHONPATH", "").split(os.pathsep)), *SYSTEM_PATH]
    sys.path_importer_cache.clear()
    code = 0
    try:
        run(arguments)
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
        code = 1
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(ValueError):
            stream.flush()
    os._exit(code)


def run(arguments):
    if arguments[0] not in ("-m", "-c"):
        subprocess.Popen = ForkingPopen
        runpy.run_path(arguments[0], run_name="__main__")
        return
    subprocess.Popen = PLAIN_POPEN
    sys.argv[:] = arguments[1:]
    sys.path.insert(0, os.getcwd())
    sys.modules["xdist.plugin"]._sys_path[:] = sys.path  # xdist gives its workers the path that it was imported with
    if arguments[0] == "-m":
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        exec(arguments[1], {"__name__": "__main__"})


class ForkingPopen(PLAIN_POPEN):
    def __init__(self, command, **options):
        if command[1:3] == ["-m", "pytest"]:
            options["preexec_fn"] = lambda: become_python(command[1:], options["env"])
        super().__init__(command, **options)


def answer(request):
    with open(request["stdout"], "ab") as stdout, open(request["stderr"], "ab") as stderr:
        process = PLAIN_POPEN(
            ["false"],  # never reached
            cwd=request["cwd"],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            preexec_fn=lambda: become_python(request["arguments"], request["env"]),
            start_new_session=True,
        )
    # Waiting with a timeout would poll.
    timer = threading.Timer(LONGEST_RUN, os.killpg, [process.pid, signal.SIGKILL])
    timer.start()
    code = process.wait()
    timer.cancel()
    timer.join()
    return code


def serve():
    # pytest must import the plugins itself, or it warns that it cannot rewrite their assertions.
    with tempfile.TemporaryDirectory() as empty:
        pytest.main([empty, "--rootdir", empty, "-c", os.devnull, "-s", "-pno:cacheprovider", "--version", "--version"])
    gc.collect()
    if hasattr(gc, "freeze"):
        gc.freeze()  # or each fork would copy all of the memory in its first collection
    with open(int(sys.argv[1]), "w", buffering=1) as answers:
        for line in sys.stdin:
            answers.write(f"{answer(json.loads(line))}\n")


if __name__ == "__main__":
    serve()

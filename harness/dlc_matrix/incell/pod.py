"""The first process in each container of a pod. Usage: pod.py cell|courier TOP IDLE_SECONDS

In the cell's container, it runs the entry script. In the sidecar, it only keeps the container alive, so that the
results can be fetched however the cell ends. Both exit when told to, or when the harness has not touched TOP for
IDLE_SECONDS. It runs as a script, so it cannot import its siblings.
"""

import json
import os
import signal
import sys
import time

EXIT_ABANDONED = 125


def _should_continue(top: str, idle_seconds: float) -> bool:
    return not os.path.exists(os.path.join(top, "stop")) and time.time() - os.stat(top).st_mtime < idle_seconds


def _start_entry(top: str) -> int:
    """Start the entry script. Its output goes to files, because the node's log is rotated and is not masked."""
    harness = os.path.join(top, "harness")
    with open(os.path.join(harness, "variables.json"), encoding="utf-8") as file:
        os.environ.update(json.load(file))
    child = os.fork()
    if not child:
        for descriptor, name in ((1, "printed"), (2, "relayed")):
            os.dup2(os.open(os.path.join(top, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), descriptor)
        os.execv(sys.executable, [sys.executable, harness])
    return child


def main(role: str, top: str, idle_seconds: float) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))  # PID 1 ignores it by default
    entry = _start_entry(top) if role == "cell" else None
    while _should_continue(top, idle_seconds):
        # Reap any child, because PID 1 adopts the processes that the tests orphan.
        child, status = os.waitpid(-1, os.WNOHANG) if entry else (0, 0)
        if child == entry:
            return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        if not child:
            time.sleep(0.05)
    return EXIT_ABANDONED if entry else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2], float(sys.argv[3])))

"""The processes of this machine."""

from pathlib import Path


def running(mark):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [path] * (mark.encode() in path.read_bytes())
        except OSError:
            continue
    return found

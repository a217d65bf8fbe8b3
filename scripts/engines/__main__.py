"""Starts real container engines one at a time, runs a command against each, and deletes them. It needs root.

    python scripts/engines [ENGINE...] [-- PYTEST-ARGUMENT...]    run the engine tests
    python scripts/engines ENGINE --exec COMMAND...               run any command, such as bash

The engines are docker-overlay2, docker-containerd, docker-rootless, podman, podman-rootless and podman-4.
"""

import os
import signal
import subprocess
import sys
import time

import beds

# tests/engines comes last, because it ends by removing all images.
TESTS = ["-m", "engine", "tests/docker/test_engine.py", "tests/runtimes", "tests/engines"]


def run_on(name: str, command: list[str]) -> tuple[bool, str]:
    """Return whether the outcome is acceptable, and a description of it."""
    if name.endswith("rootless") and (refusal := beds.check_user_namespaces()):
        return True, f"SKIPPED, as this host gives ordinary users no user namespaces ({refusal})"
    started = time.monotonic()
    try:
        with beds.start(name) as bed:
            version = bed.call_client("version", "--format", "{{or .Server.Version .Client.Version}}").stdout.strip()
            print(f"== {name} {version}", flush=True)
            code = subprocess.call(bed.wrap(command), env=bed.environment)
    except beds.BedError as error:
        return False, f"FAILED to start\n{error}"
    outcome = f"FAILED with exit code {code}" if code else "passed"
    return code == 0, f"{version} {outcome} in {time.monotonic() - started:.0f} s"


def main(words: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    split = next((index for index, word in enumerate(words) if word.startswith("-")), len(words))
    names, rest = words[:split] or list(beds.ROOTS), words[split:]
    if not set(names) <= set(beds.ROOTS) or rest in (["--exec"], ["--help"]):
        print(__doc__, file=sys.stderr)
        return 2
    if os.geteuid():
        print("error: starting an engine needs root; run this with sudo", file=sys.stderr)
        return 3
    if rest[:1] == ["--exec"]:
        command = rest[1:]
    else:
        command = [sys.executable, "-m", "pytest", "--require-docker", *TESTS, *(word for word in rest if word != "--")]
    outcomes = {name: run_on(name, command) for name in names}
    for name, (_, description) in outcomes.items():
        print(f"{name}: {description}")
    return 0 if all(acceptable for acceptable, _ in outcomes.values()) else 1


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {error.cmd[0]} failed")
    except KeyboardInterrupt:
        sys.exit(130)

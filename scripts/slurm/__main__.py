"""Starts a real Slurm cluster of one node, runs a command as an ordinary user of it, and deletes it. It needs root.

    python -m scripts.slurm [RELEASE] [PYTEST-ARGUMENT...]    run the tests of the slurm and apptainer runtimes
    python -m scripts.slurm [RELEASE] --exec COMMAND...       run any command, such as bash

RELEASE is the Debian release whose Slurm is used: bookworm (the default) or trixie.
"""

import signal
import subprocess
import sys

from scripts.slurm import bed

from dlc_matrix.errors import CellError

PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--require-docker"]
_PARALLEL = ["-n", "3", "--dist", "worksteal", "-k", "slurm or apptainer"]
# The second group needs the cluster to itself. The two torch cells of test_torch.py run only when they are named.
GROUPS = [
    [*_PARALLEL, "tests/runtimes", "tests/slurm/test_apptainer.py", "tests/slurm/test_jobs.py"],
    ["tests/slurm/test_gpus.py", "tests/slurm/test_faults.py", "tests/slurm/test_login.py"],
]


def main(words: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    release = words.pop(0) if words and words[0] in bed.RELEASES else bed.RELEASES[0]
    if words in (["--exec"], ["--help"]):
        print(__doc__, file=sys.stderr)
        return 2
    if words[:1] == ["--exec"]:
        commands = [words[1:]]
    else:
        commands = [[*PYTEST, *arguments] for arguments in ([words] if words else GROUPS)]
    with bed.start(release) as cluster:
        print(f"== {cluster.describe()}", flush=True)
        codes = [subprocess.call(cluster.wrap(command), env=cluster.environment) for command in commands]
    return next(filter(None, codes), 0)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except bed.BedError as problem:
        sys.exit(f"error: {problem}")
    except CellError as problem:
        sys.exit(f"error: {problem.message}")
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: {error.cmd[0]} failed")
    except KeyboardInterrupt:
        sys.exit(130)

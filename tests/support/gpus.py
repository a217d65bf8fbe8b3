"""A stand-in for NVIDIA hardware."""

import subprocess
import sys
import uuid

SCRIPT = """\
#!{python}
import sys

cards, failure, old = {cards!r}, {failure!r}, {old!r}
if failure:
    print(failure[1])
    sys.exit(failure[0])
if old and "compute_cap" in sys.argv[1]:
    print('Field "compute_cap" is not a valid field to query.')
    sys.exit(2)
for card in cards:
    if sys.argv[1] == "-L":
        print("GPU {{index}}: {{name}} (UUID: {{uuid}})".format(**card))
    else:
        print(", ".join(card[field] for field in sys.argv[1].partition("=")[2].split(",")))
"""


def stand_in_nvidia_smi(folder, count=0, *, failure=None, old=False, names=(), **fields):
    """Returns the cards' UUIDs. `fields` replace an H100's, and `names` those of the first cards."""
    own = uuid.uuid5(uuid.NAMESPACE_URL, str(folder)).hex[:12]  # on the engine, other tests' containers hold theirs
    cards = [
        {
            "index": str(n),
            "uuid": f"GPU-{n}{n}{n}{n}aaaa-bbbb-cccc-dddd-{own}",
            "name": names[n] if n < len(names) else "NVIDIA H100 80GB HBM3",
            "driver_version": "580.65.06",
            "compute_cap": "9.0",
            **fields,
        }
        for n in range(count)
    ]
    folder.mkdir(exist_ok=True)
    script = folder / "nvidia-smi"
    script.write_text(SCRIPT.format(python=sys.executable, cards=cards, failure=failure, old=old))
    script.chmod(0o755)
    return [card["uuid"] for card in cards]


DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) {
    *count = 0;
    for (const char *rest = getenv("CUDA_VISIBLE_DEVICES"); (rest = strstr(rest, "GPU-")); rest++) ++*count;
    return 0;
}
"""


def stand_in_driver(folder):
    """A libcuda that offers the visible cards. Returns its folder, for LD_LIBRARY_PATH."""
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return str(folder)

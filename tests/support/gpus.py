"""A fake nvidia-smi and a fake CUDA driver."""

import subprocess
import sys
import uuid

SCRIPT = """\
#!{python}
import sys

gpus, failure, old = {gpus!r}, {failure!r}, {old!r}
if failure:
    print(failure[1])
    sys.exit(failure[0])
if old and "compute_cap" in sys.argv[1]:
    print('Field "compute_cap" is not a valid field to query.')
    sys.exit(2)
for gpu in gpus:
    if sys.argv[1] == "-L":
        print("GPU {{index}}: {{name}} (UUID: {{uuid}})".format(**gpu))
    else:
        print(", ".join(gpu[field] for field in sys.argv[1].partition("=")[2].split(",")))
"""


def fake_nvidia_smi(directory, count=0, *, failure=None, old=False, names=(), **fields):
    """Write a fake nvidia-smi and return its GPUs' UUIDs. The GPUs are H100s, unless `names` or `fields` differ."""
    own = uuid.uuid5(uuid.NAMESPACE_URL, str(directory)).hex[:12]  # unique, as parallel tests share the engine
    gpus = [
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
    directory.mkdir(exist_ok=True)
    script = directory / "nvidia-smi"
    script.write_text(SCRIPT.format(python=sys.executable, gpus=gpus, failure=failure, old=old))
    script.chmod(0o755)
    return [gpu["uuid"] for gpu in gpus]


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


def fake_driver(directory):
    """Compile a fake libcuda that reports the visible GPUs, and return its directory for LD_LIBRARY_PATH."""
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", directory / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return str(directory)

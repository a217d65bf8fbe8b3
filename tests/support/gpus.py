"""A fake nvidia-smi and a fake CUDA driver."""

import subprocess
import sys
import uuid

SCRIPT = """\
#!{python}
import sys

gpus, failure, old, lost = {gpus!r}, {failure!r}, {old!r}, {lost!r}
if failure:
    print(failure[1])
    sys.exit(failure[0])
if old and "compute_cap" in sys.argv[1]:
    print('Field "compute_cap" is not a valid field to query.')
    sys.exit(2)
if sys.argv[-1].startswith("--id="):
    gpus, lost = [gpu for gpu in gpus if gpu["uuid"] == sys.argv[-1][5:]], None
for gpu in gpus:
    if lost and gpu["index"] == lost["index"]:
        print("Unable to determine the device handle for GPU0000:17:00.0: Unknown Error")
    elif sys.argv[1] == "-L":
        print("GPU {{index}}: {{name}} (UUID: {{uuid}})".format(**gpu))
    elif not lost or lost["lists_others"]:
        print(", ".join(gpu[field] for field in sys.argv[1].partition("=")[2].split(",")))
sys.exit(lost["exit_code"] if lost else 0)
"""


def fake_nvidia_smi(directory, count=0, *, failure=None, old=False, lost=None, names=(), **fields):
    """Write a fake nvidia-smi and return its GPUs' UUIDs. The GPUs are H100s, unless `names` or `fields` differ.

    `lost` has the `index` of a GPU that is lost, the `exit_code`, and whether a query still `lists_others`.
    """
    own = uuid.uuid5(uuid.NAMESPACE_URL, str(directory)).hex[:12]  # unique, as parallel tests share the engine
    gpus = [
        {
            "index": str(n),
            "uuid": f"GPU-{n}{n}{n}{n}aaaa-bbbb-cccc-dddd-{own}",
            "name": names[n] if n < len(names) else "NVIDIA H100 80GB HBM3",
            "driver_version": "580.65.06",
            "compute_cap": "9.0",
            "compute_mode": "Default",
            **fields,
        }
        for n in range(count)
    ]
    directory.mkdir(exist_ok=True)
    script = directory / "nvidia-smi"
    script.write_text(SCRIPT.format(python=sys.executable, gpus=gpus, failure=failure, old=old, lost=lost))
    script.chmod(0o755)
    return [gpu["uuid"] for gpu in gpus]


DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static const char *known[] = {KNOWN 0}, *bad[] = {BAD 0}, *visible[64];
static int count;

int cuInit(unsigned flags) {
    const char *setting = getenv("CUDA_VISIBLE_DEVICES");
    count = 0;
    for (; !setting && known[count]; count++) visible[count] = known[count];
    for (char *entry = setting ? strtok(strdup(setting), ",") : 0; entry; entry = strtok(0, ",")) {
        unsigned index = atoi(entry);
        const char *name = entry[0] == 'G' ? entry : index < sizeof known / sizeof *known ? known[index] : 0;
        if (!name) break;
        visible[count++] = name;
    }
    for (int n = 0; n < count; n++)
        for (const char **name = bad; *name; name++)
            if (!strcmp(*name, visible[n])) return 999;
    return 0;
}
int cuDeviceGetCount(int *result) { *result = count; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetUuid(unsigned char *bytes, int device) {
    const char *text = visible[device] + strlen("GPU-");
    for (int n = 0; n < 16; n++, text += 2) sscanf(text += *text == '-', "%2hhx", bytes + n);
    return 0;
}
"""


def fake_driver(directory, uuids=(), bad=()):
    """Compile a fake libcuda that reports the visible GPUs, and return its directory for LD_LIBRARY_PATH.

    It knows an index only for each of `uuids`. It fails to start if one of the `bad` UUIDs is visible.
    """
    lists = ["-D" + name + "=" + "".join(f'"{u}",' for u in items) for name, items in (("KNOWN", uuids), ("BAD", bad))]
    command = ["cc", "-shared", "-fPIC", *lists, "-x", "c", "-", "-o", directory / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return str(directory)

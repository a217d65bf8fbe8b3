"""Makes sure that programs are on PATH before a long check starts. Usage: programs.py PROGRAM...

Missing programs are installed with apt where that needs no password. Otherwise they are named, and the exit code is 3.
"""

import os
import shlex
import shutil
import subprocess
import sys

# The Debian package of each program whose name differs from it.
PACKAGES = {
    "c++": "g++",
    "cc": "gcc",
    "docker": "docker.io",
    "nsenter": "util-linux",
    "ps": "procps",
    "setpriv": "util-linux",
    "unshare": "util-linux",
}
ALTERNATIVES = {"chromium": "google-chrome"}
# Installing these would start a service, which is the machine owner's decision.
NEVER_INSTALLED = {"docker"}


def find_missing(programs: list[str]) -> list[str]:
    return [name for name in programs if not (shutil.which(name) or shutil.which(ALTERNATIVES.get(name, name)))]


def list_packages(programs: list[str]) -> list[str]:
    return sorted({PACKAGES.get(name, name) for name in programs})


def install(packages: list[str]) -> None:
    sudo = [] if os.geteuid() == 0 else ["sudo", "--non-interactive", "--preserve-env=DEBIAN_FRONTEND"]
    if find_missing([*sudo[:1], "apt-get"]):
        return
    print(f"installing {', '.join(packages)}", file=sys.stderr)
    environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    # A failed update is not fatal, because one unreachable source must not hide the others.
    for arguments in (["update"], ["install", "--yes", "--no-install-recommends", *packages]):
        subprocess.run([*sudo, "apt-get", "--quiet", *arguments], env=environment, check=False)


def main(programs: list[str]) -> int:
    missing = find_missing(programs)
    if missing and not NEVER_INSTALLED.intersection(missing):
        install(list_packages(missing))
    if missing := find_missing(programs):
        command = shlex.join(["sudo", "apt-get", "install", *list_packages(missing)])
        print(f"error: not on PATH: {', '.join(missing)}; on Debian or Ubuntu, run `{command}`", file=sys.stderr)
        return 3
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

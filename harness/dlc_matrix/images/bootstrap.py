"""A Debian base made from Debian's packages, for a machine that reaches no registry."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from dlc_matrix.engines.base import ContainerEngine
from dlc_matrix.engines.model import LABEL
from dlc_matrix.errors import HostError
from dlc_matrix.host.network import apt_options, without_logins
from dlc_matrix.images.layers import REPOSITORY
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.processes import run_process

DESCRIPTION = "debian12, bootstrapped"
_SUITE = "bookworm"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_KEYRING = "usr/share/keyrings/debian-archive-keyring.gpg"
# mmdebstrap copies these from the host, and the first holds its apt options.
_HOST_FILES = ("etc/apt/apt.conf.d/99mmdebstrap", "etc/resolv.conf", "etc/hostname")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

Run = Callable[[Sequence[str]], None]


def bootstrap_tag(engine: ContainerEngine) -> str:
    return tag_for(engine.info.architecture)


def tag_for(processor: str) -> str:
    return f"{REPOSITORY}:base-{_SUITE}-{processor}"


def bootstrap(engine: ContainerEngine, cancellation: Cancellation, log: Callable[[str], None]) -> None:
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
        folder = Path(scratch)
        folder.chmod(0o755)  # apt and mmdebstrap both work as another user

        def run(command: Sequence[str]) -> None:
            finished = run_process(command, cancellation, cwd=folder, on_line=lambda line: log(without_logins(line)))
            if finished.code:
                detail = without_logins("\n".join(finished.output.splitlines()[-10:]))
                raise _cannot(f"{Path(command[0]).name} failed (without root it needs uidmap)", detail)

        archive = folder / "base.tar"
        run(
            [
                *_mmdebstrap(folder, run),
                "--variant=apt",
                f"--architectures={_ARCHITECTURES[engine.info.architecture]}",
                *(f"--aptopt={option}" for option in apt_options()),
                "--customize-hook=rm -f " + " ".join(f'"$1/{path}"' for path in _HOST_FILES),
                _SUITE,
                str(archive),
            ]
        )
        changes = [f"ENV PATH={_PATH}", 'CMD ["bash"]', f"LABEL {LABEL}.layer=base"]
        engine.import_image(archive, bootstrap_tag(engine), changes)


def _mmdebstrap(folder: Path, run: Run) -> list[str]:
    """The command. What the host lacks is unpacked into `folder`, so nothing is installed on it."""
    installed = shutil.which("mmdebstrap")
    missing = ["mmdebstrap"] * (not installed) + ["debian-archive-keyring"] * (not Path("/", _KEYRING).exists())
    if missing:
        if not shutil.which("apt-get"):
            raise _cannot("that needs mmdebstrap and apt", "")
        (folder / "lists/partial").mkdir(parents=True)
        apt = ["apt-get", "-q", "-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
        # The host's own configuration runs hooks after an update, and they would act on the host.
        (folder / "apt.conf").write_text("#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n")
        apt += ["-c", str(folder / "apt.conf"), *(["-o", "APT::Sandbox::User=root"] * (os.geteuid() == 0))]
        run(["sh", "-c", '"$@" update || true', "sh", *apt])  # one dead source must not hide the others
        run([*apt, "download", *missing])
        for package in folder.glob("*.deb"):
            run(["dpkg-deb", "--extract", str(package), str(folder / "tools")])
    keyring = folder / "tools" / _KEYRING
    return [
        installed or str(folder / "tools/usr/bin/mmdebstrap"),
        *([f"--keyring={keyring}"] * keyring.exists()),
    ]


def _cannot(cause: str, detail: str) -> HostError:
    return HostError(
        "no-registry",
        f"no registry answers, and a Debian base could not be made: {cause}; "
        f"or set base to an image that this engine has\n{detail}".strip(),
    )

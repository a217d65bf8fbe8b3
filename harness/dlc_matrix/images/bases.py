"""Provides base images: pulls them, or bootstraps a Debian base if no registry can be reached."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from dlc_matrix.engines.base import ContainerEngine
from dlc_matrix.engines.errors import CredentialsError, RegistryError
from dlc_matrix.engines.model import LABEL
from dlc_matrix.errors import ALLOW_SUBSTITUTES, BuildError, CellError, HostError
from dlc_matrix.host.network import UNREACHABLE, mask_logins, read_apt_options
from dlc_matrix.images.layers import REPOSITORY
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.processes import run_process

BOOTSTRAP_DESCRIPTION = "debian12, bootstrapped"
_SUITE = "bookworm"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_KEYRING = "usr/share/keyrings/debian-archive-keyring.gpg"
# mmdebstrap copies these from the host, and the first holds its apt options.
_HOST_FILES = ("etc/apt/apt.conf.d/99mmdebstrap", "etc/resolv.conf", "etc/hostname")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

Run = Callable[[Sequence[str]], None]


class RegistryUnreachableError(HostError):
    """The one failure that allows a substitute: a mistyped or forbidden image must not quietly become Debian."""

    def __init__(self, reference: str, detail: str) -> None:
        super().__init__(
            "no-registry",
            f"no registry answers for {reference}; load or mirror that image, set base, "
            f"or {ALLOW_SUBSTITUTES} to build on Debian\n{detail}",
        )
        self.detail = detail


def pull_image(engine: ContainerEngine, reference: str, cancellation: Cancellation, log: Callable[[str], None]) -> None:
    try:
        engine.pull(reference, cancellation, log)
    except RegistryError as error:
        raise make_pull_error(engine, reference, error) from None


def make_pull_error(engine: ContainerEngine, reference: str, error: RegistryError) -> CellError:
    detail = error.detail
    if isinstance(error, CredentialsError):
        return _refused(engine, reference, detail)
    if "no space left" in detail.lower():
        return HostError("no-disk", f"the disk filled up while pulling {reference}; free some space\n{detail}")
    if UNREACHABLE.search(detail):
        return RegistryUnreachableError(reference, detail)
    if re.search("manifest unknown|not found|invalid reference|no matching manifest", detail):
        return BuildError(
            "no-such-base", f"there is no image {reference}; check its name, or the cuda and os that chose it\n{detail}"
        )
    return _refused(engine, reference, detail)


def _refused(engine: ContainerEngine, reference: str, detail: str) -> HostError:
    fix = f"check its name, and `{format_login_command(reference, engine.info.command)}`"
    return HostError("no-registry", f"could not pull {reference}; {fix}\n{detail}")


def format_login_command(reference: str, program: str) -> str:
    if ecr := re.match(r"\d{12}\.dkr\.ecr\.([a-z0-9-]+)\.[^/]+", reference):
        return f"aws ecr get-login-password --region {ecr[1]} | {program} login -u AWS --password-stdin {ecr[0]}"
    return f"{program} login"


def bootstrap_tag(engine: ContainerEngine) -> str:
    return bootstrap_tag_for(engine.info.architecture)


def bootstrap_tag_for(processor: str) -> str:
    return f"{REPOSITORY}:base-{_SUITE}-{processor}"


def bootstrap_base(engine: ContainerEngine, cancellation: Cancellation, log: Callable[[str], None]) -> None:
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
        folder = Path(scratch)
        folder.chmod(0o755)  # apt and mmdebstrap both work as another user

        def run(command: Sequence[str]) -> None:
            finished = run_process(command, cancellation, cwd=folder, on_line=lambda line: log(mask_logins(line)))
            if finished.code:
                detail = mask_logins("\n".join(finished.output.splitlines()[-10:]))
                raise _cannot(f"{Path(command[0]).name} failed (without root it needs uidmap)", detail)

        archive = folder / "base.tar"
        run(
            [
                *_mmdebstrap(folder, run),
                "--variant=apt",
                f"--architectures={_ARCHITECTURES[engine.info.architecture]}",
                *(f"--aptopt={option}" for option in read_apt_options()),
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

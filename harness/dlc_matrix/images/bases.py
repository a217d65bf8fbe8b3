"""Provides base images: pulls them, or bootstraps a Debian base if no registry can be reached."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from dlc_matrix.engines.base import ContainerEngine, Log
from dlc_matrix.engines.errors import CredentialsError, RegistryError
from dlc_matrix.engines.model import LABEL
from dlc_matrix.errors import ALLOW_SUBSTITUTES, BuildError, CellError, HostError
from dlc_matrix.host.architecture import DEBIAN_ARCHITECTURES
from dlc_matrix.host.network import UNREACHABLE, mask_logins, read_apt_options
from dlc_matrix.images.layers import REPOSITORY
from dlc_matrix.images.registry_errors import suggest_fix_for_outage, suggest_login
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.processes import run_process

BOOTSTRAP_DESCRIPTION = "debian12, bootstrapped"
_SUITE = "bookworm"
_KEYRING = "usr/share/keyrings/debian-archive-keyring.gpg"
# mmdebstrap copies these files from the host. The first contains the host's apt options.
_HOST_FILES = ("etc/apt/apt.conf.d/99mmdebstrap", "etc/resolv.conf", "etc/hostname")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_RunCommand = Callable[[Sequence[str]], None]


class RegistryUnreachableError(HostError):
    """The only pull failure that allows a substitute base. A mistyped or forbidden image must not become Debian."""

    def __init__(self, reference: str, detail: str) -> None:
        super().__init__(
            ReasonCode.NO_REGISTRY,
            f"cannot reach the registry for {reference}; load or mirror that image, set `base`, "
            f"or {ALLOW_SUBSTITUTES} to build on Debian\n{detail}",
        )
        self.detail = detail


def pull_image(engine: ContainerEngine, reference: str, cancellation: Cancellation, log: Log) -> None:
    try:
        engine.pull(reference, cancellation, log)
    except RegistryError as error:
        raise make_pull_error(engine, reference, error) from None


def make_pull_error(engine: ContainerEngine, reference: str, error: RegistryError) -> CellError:
    """Return the error to show for a failed pull or lookup, with the fix that matches its cause."""
    detail = error.detail
    if isinstance(error, CredentialsError):
        return _make_refused_error(engine, reference, detail)
    if "no space left" in detail.lower():
        return HostError(ReasonCode.NO_DISK, f"the disk filled up while pulling {reference}; free some space\n{detail}")
    if fix := suggest_fix_for_outage(reference, engine.info.command, detail):
        return HostError(ReasonCode.NO_REGISTRY, f"the registry did not serve {reference}; {fix}\n{detail}")
    if UNREACHABLE.search(detail):
        return RegistryUnreachableError(reference, detail)
    if re.search("manifest unknown|name unknown|not found|invalid reference|no matching manifest", detail):
        fix = "check its name, or the `cuda` and `os` values that selected it"
        return BuildError(ReasonCode.NO_SUCH_BASE, f"there is no image {reference}; {fix}\n{detail}")
    return _make_refused_error(engine, reference, detail)


def _make_refused_error(engine: ContainerEngine, reference: str, detail: str) -> HostError:
    fix = suggest_login(reference, engine.info.command, detail)
    return HostError(ReasonCode.NO_REGISTRY, f"could not pull {reference}; {fix}\n{detail}")


def bootstrap_tag(engine: ContainerEngine) -> str:
    return bootstrap_tag_for(engine.info.architecture)


def bootstrap_tag_for(architecture: str) -> str:
    return f"{REPOSITORY}:base-{_SUITE}-{architecture}"


def bootstrap_base(engine: ContainerEngine, cancellation: Cancellation, log: Log) -> None:
    """Create a Debian base image from Debian's packages, for a machine that cannot reach any registry."""
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
        directory = Path(scratch)
        directory.chmod(0o755)  # apt and mmdebstrap both switch to another user.

        def run(command: Sequence[str]) -> None:
            result = run_process(command, cancellation, cwd=directory, on_line=lambda line: log(mask_logins(line)))
            if result.code:
                detail = mask_logins("\n".join(result.output.splitlines()[-10:]))
                raise _make_bootstrap_error(
                    f"{Path(command[0]).name} failed (it needs root, or the uidmap package)", detail
                )

        archive = directory / "base.tar"
        run(
            [
                *_prepare_mmdebstrap(directory, run),
                "--variant=apt",
                f"--architectures={DEBIAN_ARCHITECTURES[engine.info.architecture]}",
                *(f"--aptopt={option}" for option in read_apt_options()),
                "--customize-hook=rm -f " + " ".join(f'"$1/{path}"' for path in _HOST_FILES),
                _SUITE,
                str(archive),
            ]
        )
        instructions = [f"ENV PATH={_PATH}", 'CMD ["bash"]', f"LABEL {LABEL}.layer=base"]
        engine.import_image(archive, bootstrap_tag(engine), instructions)


def _prepare_mmdebstrap(directory: Path, run: _RunCommand) -> list[str]:
    """Return the mmdebstrap command. Missing tools are unpacked into `directory`, not installed on the host."""
    installed = shutil.which("mmdebstrap")
    missing = []
    if not installed:
        missing.append("mmdebstrap")
    if not Path("/", _KEYRING).exists():
        missing.append("debian-archive-keyring")
    if missing:
        if not shutil.which("apt-get"):
            raise _make_bootstrap_error("mmdebstrap and apt are required", "")
        (directory / "lists/partial").mkdir(parents=True)
        apt = ["apt-get", "-q", "-o", f"Dir::State::Lists={directory}/lists", "-o", f"Dir::Cache={directory}"]
        # Disable the hooks that the host's configuration runs after an update, because they would change the host.
        (directory / "apt.conf").write_text(
            "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"
        )
        apt += ["-c", str(directory / "apt.conf")]
        if os.geteuid() == 0:
            apt += ["-o", "APT::Sandbox::User=root"]
        run(["sh", "-c", '"$@" update || true', "sh", *apt])  # One unreachable source must not stop the others.
        run([*apt, "download", *missing])
        for package in directory.glob("*.deb"):
            run(["dpkg-deb", "--extract", str(package), str(directory / "tools")])
    command = [installed or str(directory / "tools/usr/bin/mmdebstrap")]
    keyring = directory / "tools" / _KEYRING
    if keyring.exists():
        command.append(f"--keyring={keyring}")
    return command


def _make_bootstrap_error(cause: str, detail: str) -> HostError:
    return HostError(
        ReasonCode.NO_REGISTRY,
        f"cannot reach a registry or bootstrap a Debian base: {cause}; "
        f"fix that, or set `base` to an image that the engine already has\n{detail}".strip(),
    )

"""Downloads the wheels that the harness, pytest and DeepSpeed need."""

import email
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
BUNDLE = CHECKOUT / ".gpu-check"
LIMIT_MIB = 64
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
TEST_TOOLS = ("pytest", "pytest-xdist")
# The host runtime locks and builds nothing, so it needs neither uv nor rattler. The others come with the machine.
_LEFT_OUT = {"uv", "py-rattler", "torch", "numpy"}


def pack(platform: str) -> None:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    harness = _drop_left_out(project["dependencies"])
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        wheels = Path(scratch, "wheels")
        _run(sys.executable, "-m", "venv", f"{scratch}/venv")
        pip = [f"{scratch}/venv/bin/python", "-m", "pip", "--quiet", "--disable-pip-version-check"]
        # DeepSpeed publishes only its source. Without torch, that builds a wheel whose operators compile on first use.
        _run(*pip, "wheel", "--no-deps", "--wheel-dir", str(wheels), _find_locked_deepspeed())
        [deepspeed] = wheels.iterdir()
        download = [*pip, "download", "--dest", str(wheels), "--only-binary=:all:"]
        download += [f"--platform=manylinux{tag}_{platform}" for tag in ("_2_28", "_2_17", "2014")]
        requirements = ["pip", "setuptools", *TEST_TOOLS, *harness, *_drop_left_out(_read_requirements(deepspeed))]
        _run(*download, "--python-version", PYTHONS[0], *requirements)
        compiled = ["==".join(path.name.split("-")[:2]) for path in wheels.glob("*-cp3*-cp3*")]
        for python in PYTHONS[1:]:
            _run(*download, "--python-version", python, "--no-deps", *compiled)
        (wheels / "harness.txt").write_text("".join(f"{line}\n" for line in harness), encoding="utf-8")
        shutil.rmtree(BUNDLE, ignore_errors=True)
        shutil.move(wheels, BUNDLE)
    _check_size()


def _run(*command: str) -> None:
    if code := subprocess.call(command):
        sys.exit(f"error: packing failed with exit code {code}, and {BUNDLE} is unchanged")


def _find_locked_deepspeed() -> str:
    lock = tomllib.loads((CHECKOUT / "matrix.lock").read_text(encoding="utf-8"))
    pins = (pin for resolution in lock["resolutions"] for pin in resolution["packages"])
    return next(pin for pin in pins if pin.startswith("deepspeed=="))


def _read_requirements(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        [name] = [name for name in archive.namelist() if name.endswith(".dist-info/METADATA")]
        metadata = email.message_from_bytes(archive.read(name))
    return [text for text in metadata.get_all("Requires-Dist", []) if "extra ==" not in text]


def _drop_left_out(requirements: list[str]) -> list[str]:
    return [text for text in requirements if re.split(r"[^\w.-]", text)[0].lower() not in _LEFT_OUT]


def _check_size() -> None:
    listing = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=CHECKOUT, text=True)
    checkout = [CHECKOUT / name for name in listing.split("\0") if name]
    own, bundle = (
        sum(path.stat().st_size for path in paths if path.is_file()) / 2**20 for paths in (checkout, BUNDLE.iterdir())
    )
    print(f"packed {bundle:.1f} MiB into {BUNDLE}; with the checkout, that is {own + bundle:.1f} MiB")
    if own + bundle >= LIMIT_MIB:
        sys.exit(f"error: together they must stay under {LIMIT_MIB} MiB; remove large files from the checkout")

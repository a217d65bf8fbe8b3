"""Splits a locked cell into layers, heaviest and most shared first, each named by its content."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from dlc_matrix.catalog.frameworks import CPU, choose_base_image
from dlc_matrix.catalog.specs import DLC_DIRECTORIES, DlcSpec, build_dlc_environment, build_dlc_labels
from dlc_matrix.locking.model import SOURCE, LockedCell, Pin, Target
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.util.git_source import GitSource
from dlc_matrix.util.text import digest, pluralize

REPOSITORY = "dlc-matrix"
CHECKOUT = "source"
# torch.compile, Triton, DeepSpeed's ops and packages without a wheel all compile on the spot.
TOOLCHAIN = ("ca-certificates", "g++", "make")
# What most cells on one framework have at the same release, whatever else they vary. One that differs only costs
# those cells the sharing.
_COMMON = frozenset(
    [
        "numpy",
        "scipy",
        "pandas",
        "pyarrow",
        "pillow",
        "sympy",
        "mpmath",
        "networkx",
        "jinja2",
        "markupsafe",
        "filelock",
        "typing-extensions",
        "packaging",
        "pyyaml",
        "regex",
        "tqdm",
        "pip",
        "setuptools",
        "pytest",
        "pytest-xdist",
        "execnet",
        "pluggy",
        "iniconfig",
        "pygments",
        "tomli",
        "exceptiongroup",
        "tensorboard",
        "tensorboard-data-server",
        "grpcio",
        "protobuf",
        "werkzeug",
        "keras",
        "libclang",
        "h5py",
    ]
)


@dataclass(frozen=True)
class Layer:
    kind: str  # its part of the tag
    title: str
    dockerfile: str
    arguments: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    python: Target | None = None  # to unpack into the context
    clone: GitSource | None = None  # to check out into the context
    # ENV and LABEL lines for the end of the Dockerfile, which cannot take their names as arguments.
    appended: tuple[str, ...] = ()
    indexes: tuple[str, ...] = ()  # needed besides the user's
    wheels_for: Target | None = None  # if it is nothing but wheels from an index

    def compute_tag(self, parent: str) -> str:
        """`parent` is the tag of the layer below, or whatever identifies the base."""
        python = self.python and (self.python.python, self.python.platform)
        lines = [*_instructions(self.dockerfile), *self.appended, *map(str, filter(None, [self.clone]))]
        content = digest(parent, lines, self.arguments, self.files, python)
        return f"{REPOSITORY}:{self.kind}-{content}"


def dockerfile_path(name: str) -> Path:
    packaged = Path(__file__).with_name("Dockerfiles")
    # A wheel holds them beside this file; a checkout has them at its top.
    return (packaged if packaged.is_dir() else Path(__file__).parents[3] / "Dockerfiles") / f"{name}.Dockerfile"


def choose_toolkit(locked: LockedCell) -> str | None:
    cell = locked.cell
    # DeepSpeed compiles CUDA code, and a DLC has nvcc. Only torch's wheels bring their own CUDA libraries.
    compiles = cell.spec or "deepspeed" in locked.versions or not all(o.isolated for o in cell.options.values())
    return cell.toolkit or ("devel" if compiles else None if cell.framework == "torch" else "runtime")


def choose_base(locked: LockedCell) -> str:
    cell = locked.cell
    cuda = cell.axes.get("toolkit-cuda") or cell.axes.get("cuda", locked.cuda)
    if cell.spec and cell.spec.base_cuda and "cuda" in cell.implied and cuda != CPU:
        cuda = cell.spec.base_cuda
    cudnn = cell.framework == "tensorflow" or cell.spec is not None
    return cell.settings.base or choose_base_image(
        None if cuda == CPU else cuda, locked.os, choose_toolkit(locked), cudnn=cudnn
    )


def plan_layers(locked: LockedCell) -> list[Layer]:
    cell, settings, target = locked.cell, locked.cell.settings, locked.target
    groups: dict[str, list[Pin]] = {"nvidia": [], "framework": [], "common": [], "packages": [], "source": []}
    for pin in locked.pins:
        groups[_group(pin, cell)].append(pin)
    layers = []
    builds = settings.project or any(settings.install) or any(SOURCE in pin.files or pin.git for pin in locked.pins)
    if cell.framework or cell.toolkit == "devel" or builds:
        layers.append(_system("tools", "compiler", TOOLCHAIN))
    layers.append(Layer("python", f"Python {target.python}", "python", python=target))
    if groups["nvidia"]:
        layers.append(_packages("nvidia", f"NVIDIA's wheels for CUDA {locked.cuda}", groups["nvidia"], target))
    if cell.framework:
        layers.append(
            _packages("framework", f"{cell.framework} {locked.versions[cell.framework]}", groups["framework"], target)
        )
    if groups["common"]:
        layers.append(_packages("common", pluralize(len(groups["common"]), "common package"), groups["common"], target))
    layers += plan_apt_layers(locked)
    plain = {pin.name for pin in groups["packages"]}
    named = [f"{name} {locked.versions[name]}" for name in cell.packages if name in plain][:1]
    rest = pluralize(len(groups["packages"]) - len(named), "package")
    layers.append(_packages("packages", " and ".join([*named, rest]), groups["packages"], target))
    layers += [_source(pin, isolated=cell.get_options(pin.name).isolated) for pin in groups["source"]]
    return [*layers, *([_dlc(cell.spec)] if cell.spec else []), *plan_setup_layers(cell)]


def plan_apt_layers(locked: LockedCell) -> list[Layer]:
    cell = locked.cell
    from_git = any(pin.git for pin in locked.pins) or any(wanted.git for wanted in cell.packages.values())
    packages = tuple({*cell.settings.apt, *["git"] * (from_git or locked.declared.installation.history)})
    return [_system("apt", pluralize(len(packages), "system package"), packages)] if packages else []


def plan_setup_layers(cell: Cell) -> list[Layer]:
    commands = cell.settings.setup
    # A shell for each command: under `-e` alone, `false && true` in the middle would not fail the build.
    script = "".join(f"bash -e -o pipefail -c {shlex.quote(command)}\n" for command in commands)
    layer = Layer("setup", pluralize(len(commands), "setup command"), "setup", files={"setup.sh": script})
    return [layer] if commands else []


def _dlc(spec: DlcSpec) -> Layer:
    def line(instruction: str, values: Mapping[str, str]) -> str:
        return " ".join([instruction, *(f"{name}={json.dumps(value)}" for name, value in values.items())])

    appended = (line("ENV", build_dlc_environment(spec)), line("LABEL", build_dlc_labels(spec)))
    return Layer("dlc", "the DLC's layout", "dlc", {"FOLDERS": " ".join(DLC_DIRECTORIES)}, appended=appended)


def _source(pin: Pin, *, isolated: bool) -> Layer:
    options = ["--no-build-isolation"] * (not isolated) + ["--require-hashes"] * (not pin.git)
    line = f"./{CHECKOUT}/{pin.git.subdirectory or ''}" if pin.git else pin.requirement
    return Layer(
        "source",
        f"{pin.name} {pin.version} from source",
        "source",
        {"OPTIONS": " ".join(options)},
        {"requirements.txt": f"{line}\n"},
        clone=pin.git,
        indexes=(pin.index,) if pin.index else (),
    )


def _group(pin: Pin, cell: Cell) -> str:
    framework = cell.framework
    if pin.git or (SOURCE in pin.files and not cell.get_options(pin.name).isolated):
        return "source"
    if framework and SOURCE not in pin.files:
        if pin.name.startswith("nvidia-") and pin.name != "nvidia-ml-py":  # that one is DeepSpeed's, and tiny
            return "nvidia"
        if pin.name in ("triton", "pytorch-triton"):
            return "framework"
        if pin.name in _COMMON and pin.name not in cell.named and not pin.url:
            return "common"
    return "framework" if pin.name == framework else "packages"


def _system(kind: str, title: str, packages: tuple[str, ...]) -> Layer:
    return Layer(kind, title, "system", arguments={"PACKAGES": " ".join(sorted(set(packages)))})


def _packages(kind: str, title: str, pins: list[Pin], target: Target) -> Layer:
    requirements = "".join(f"{pin.requirement}\n" for pin in sorted(pins, key=lambda pin: pin.name))
    indexes = tuple(sorted({pin.index for pin in pins if pin.index}))
    wheels_for = None if any(pin.url or SOURCE in pin.files for pin in pins) else target
    files = {"requirements.txt": requirements}
    return Layer(kind, title, "packages", files=files, indexes=indexes, wheels_for=wheels_for)


@cache
def _instructions(dockerfile: str) -> list[str]:
    """Without the comments: rewording one should not rebuild gigabytes."""
    lines = (line.strip() for line in dockerfile_path(dockerfile).read_text(encoding="utf-8").splitlines())
    return [line for line in lines if line and not line.startswith("#")]

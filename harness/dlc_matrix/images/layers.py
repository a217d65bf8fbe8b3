"""Splits a locked cell into layers, the largest and most widely shared first. A layer's tag is a hash of its inputs."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from dlc_matrix.catalog.frameworks import CPU
from dlc_matrix.catalog.hardware import list_torch_capabilities
from dlc_matrix.catalog.specs import DLC_DIRECTORIES, DlcSpec, build_dlc_environment, build_dlc_labels
from dlc_matrix.incell.cuda_builds import ARCHITECTURES, FORCE_CUDA
from dlc_matrix.locking.model import SOURCE, LockedCell, Pin, Target
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.util.git_source import GitSource
from dlc_matrix.util.text import digest, pluralize

REPOSITORY = "dlc-matrix"
CHECKOUT = "source"
# torch.compile, Triton, DeepSpeed's ops and packages without a wheel all need a compiler in the image.
TOOLCHAIN = ("ca-certificates", "g++", "make")
# Most cells with the same framework have the same versions of these packages, so they get a layer of their own.
# A cell with a different version of one of them still works, but does not share that layer.
_COMMON_PACKAGES = frozenset(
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
    """The inputs of one image layer. Changing anything that `compute_tag` hashes makes users rebuild their images."""

    kind: str  # appears in the tag
    title: str  # shown to users
    dockerfile: str  # a name in Dockerfiles/, without the suffix
    arguments: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    python: Target | None = None  # a Python to unpack into the build context
    clone: GitSource | None = None  # a repository to check out into the build context
    # ENV and LABEL lines to append to the Dockerfile, because build arguments cannot supply their names.
    appended: tuple[str, ...] = ()
    indexes: tuple[str, ...] = ()  # package indexes that are needed in addition to the user's
    # Set if the lock says which pins come from PyTorch's index, so that the user's settings must not add that index.
    ignores_extra_torch_indexes: bool = False
    # Set while the layer's packages are built, if there is an nvcc.
    cuda_variables: Mapping[str, str] = field(default_factory=dict)

    def compute_tag(self, parent: str) -> str:
        """`parent` is the tag of the layer below, or the identity of the base image."""
        python = self.python and (self.python.python, self.python.platform)
        lines = [*_read_instructions(self.dockerfile), *self.appended]
        if self.clone:
            lines.append(str(self.clone))
        lines += [f"{name}={value}" for name, value in self.cuda_variables.items()]
        content = digest(parent, lines, self.arguments, self.files, python)
        return f"{REPOSITORY}:{self.kind}-{content}"


def dockerfile_path(name: str) -> Path:
    packaged = Path(__file__).with_name("Dockerfiles")
    # The Dockerfiles are beside this file in an installed package, and at the root of a source checkout.
    return (packaged if packaged.is_dir() else Path(__file__).parents[3] / "Dockerfiles") / f"{name}.Dockerfile"


def plan_layers(locked: LockedCell) -> list[Layer]:
    """Return the layers of the cell's image, lowest first."""
    cell, settings, target = locked.cell, locked.cell.settings, locked.target
    groups: dict[str, list[Pin]] = {"nvidia": [], "framework": [], "common": [], "packages": [], "source": []}
    for pin in locked.pins:
        groups[_choose_layer_kind(pin, cell)].append(pin)
    layers = []
    needs_compiler = (
        settings.project or any(settings.install) or any(SOURCE in pin.files or pin.git for pin in locked.pins)
    )
    if cell.framework or cell.toolkit == "devel" or needs_compiler:
        layers.append(_make_system_layer("tools", "compiler", TOOLCHAIN))
    layers.append(Layer("python", f"Python {target.python}", "python", python=target))
    if groups["nvidia"]:
        layers += _make_package_layers("nvidia", groups["nvidia"], locked)
    if cell.framework:
        layers += _make_package_layers("framework", groups["framework"], locked)
    if groups["common"]:
        layers += _make_package_layers("common", groups["common"], locked)
    layers += plan_apt_layers(locked)
    layers += _make_package_layers("packages", groups["packages"], locked)
    for pin in groups["source"]:
        layer = _make_source_layer(pin, isolated=cell.get_options(pin.name).isolated)
        layers.append(replace(layer, cuda_variables=list_cuda_build_variables(locked)))
    if cell.spec:
        layers.append(_make_dlc_layer(cell.spec))
    return [*layers, *plan_setup_layers(cell)]


def list_cuda_build_variables(locked: LockedCell, capabilities: Sequence[str] = ()) -> dict[str, str]:
    """Return the variables with which torch extensions compile their CUDA code although they see no GPU.

    An image may run on any host, so the default is to compile for every GPU that the cell's torch supports.
    """
    cell, version = locked.cell, locked.versions.get("torch", "").partition("+")[0]
    if not version or locked.cuda in (None, CPU):
        return {}
    toolkit = cell.axes.get("toolkit-cuda", locked.cuda)
    default = " ".join(capabilities or list_torch_capabilities(version, locked.cuda, toolkit))
    architectures = cell.env.get(ARCHITECTURES, default)
    return {ARCHITECTURES: architectures, FORCE_CUDA: cell.env.get(FORCE_CUDA, "1")} if architectures else {}


def plan_apt_layers(locked: LockedCell) -> list[Layer]:
    cell = locked.cell
    from_git = any(pin.git for pin in locked.pins) or any(wanted.git for wanted in cell.packages.values())
    packages = set(cell.settings.apt)
    if from_git or locked.declared.installation.history:
        packages.add("git")
    if not packages:
        return []
    return [_make_system_layer("apt", pluralize(len(packages), "system package"), tuple(packages))]


def plan_setup_layers(cell: Cell) -> list[Layer]:
    commands = cell.settings.setup
    if not commands:
        return []
    # Each command gets its own shell. In one script, `set -e` would ignore a failure such as `false && true`.
    script = "".join(f"bash -e -o pipefail -c {shlex.quote(command)}\n" for command in commands)
    return [Layer("setup", pluralize(len(commands), "setup command"), "setup", files={"setup.sh": script})]


def _make_dlc_layer(spec: DlcSpec) -> Layer:
    def format_line(instruction: str, values: Mapping[str, str]) -> str:
        return " ".join([instruction, *(f"{name}={json.dumps(value)}" for name, value in values.items())])

    appended = (format_line("ENV", build_dlc_environment(spec)), format_line("LABEL", build_dlc_labels(spec)))
    return Layer("dlc", "the DLC's layout", "dlc", {"FOLDERS": " ".join(DLC_DIRECTORIES)}, appended=appended)


def _make_source_layer(pin: Pin, *, isolated: bool) -> Layer:
    options = []
    if not isolated:
        options.append("--no-build-isolation")
    if not pin.git:
        options.append("--require-hashes")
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


def _choose_layer_kind(pin: Pin, cell: Cell) -> str:
    framework = cell.framework
    if pin.git or (SOURCE in pin.files and not cell.get_options(pin.name).isolated):
        return "source"
    if framework and SOURCE not in pin.files:
        # nvidia-ml-py is a small dependency of DeepSpeed, not a CUDA library.
        if pin.name.startswith("nvidia-") and pin.name != "nvidia-ml-py":
            return "nvidia"
        if pin.name in ("triton", "pytorch-triton"):
            return "framework"
        if pin.name in _COMMON_PACKAGES and pin.name not in cell.named and not pin.url:
            return "common"
    return "framework" if pin.name == framework else "packages"


def _make_system_layer(kind: str, title: str, packages: tuple[str, ...]) -> Layer:
    return Layer(kind, title, "system", arguments={"PACKAGES": " ".join(sorted(set(packages)))})


def _make_package_layers(kind: str, pins: list[Pin], locked: LockedCell) -> list[Layer]:
    """Return one layer for each index that these pins come from.

    Two indexes can have different files with the same name, as PyPI and PyTorch's index do for triton. One uv command
    would take every file from the same one of them, and some would not match their hashes.
    """
    by_index: dict[str | None, list[Pin]] = {}
    for pin in sorted(pins, key=lambda pin: pin.name):
        by_index.setdefault(pin.index, []).append(pin)
    main = next((pin.index for pin in pins if pin.name == locked.cell.framework), None)
    if main not in by_index:
        main = next(iter(by_index), None)
    others = [_make_package_layer("packages", group, locked) for index, group in by_index.items() if index != main]
    return [*others, _make_package_layer(kind, by_index.get(main, []), locked)]


def _make_package_layer(kind: str, pins: list[Pin], locked: LockedCell) -> Layer:
    # Release 0.1.0 did not record the index of a torch build that came from one of the user's extra indexes.
    unattributed = any(pin.name == "torch" and "+" in pin.version and not pin.index for pin in locked.pins)
    return Layer(
        kind,
        _describe_packages(kind, pins, locked),
        "packages",
        files={"requirements.txt": "".join(f"{pin.requirement}\n" for pin in pins)},
        indexes=tuple({pin.index for pin in pins if pin.index}),
        ignores_extra_torch_indexes=not unattributed,
    )


def _describe_packages(kind: str, pins: list[Pin], locked: LockedCell) -> str:
    cell, versions = locked.cell, {pin.name: pin.version for pin in pins}
    if kind == "nvidia":
        return f"NVIDIA's wheels for CUDA {locked.cuda}"
    if kind == "framework":
        return f"{cell.framework} {locked.versions[str(cell.framework)]}"
    if kind == "common":
        return pluralize(len(pins), "common package")
    if len(pins) == 1:
        return f"{pins[0].name} {pins[0].version}"
    named = [f"{name} {versions[name]}" for name in cell.packages if name in versions][:1]
    return " and ".join([*named, pluralize(len(pins) - len(named), "package")])


@cache
def _read_instructions(dockerfile: str) -> list[str]:
    """Return a Dockerfile's lines without its comments, so that editing a comment does not change any tag."""
    lines = (line.strip() for line in dockerfile_path(dockerfile).read_text(encoding="utf-8").splitlines())
    return [line for line in lines if line and not line.startswith("#")]

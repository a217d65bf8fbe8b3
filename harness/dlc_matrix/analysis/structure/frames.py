"""A frame of a traceback, and the package that its file belongs to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from dlc_matrix.catalog.owners import find_package, is_known_module

_INSTALLED = re.compile(r".*(?:site|dist)-packages/(?:[^/]+\.egg/)?(?P<path>.+)")
# pip and uv unpack a source distribution into these folders to build it.
_BEING_BUILT = re.compile(
    r"/pip-(?:install|wheel|download)-[^/]+/([\w.-]+?)(?:_[0-9a-f]{32})?/|/sdists-v\d+/pypi/([\w.-]+)/"
)
# The standard library, generated code, console scripts and the C sources of extensions.
_INTERPRETER = re.compile(
    r"<(?!ipython|cell)|.*/lib(?:64)?/(?:python|pypy)\d\.\d+t?/|.*/Lib/"
    r"|.*/(?:bin|Scripts)/[\w-]+(?:\.exe/.*|-script\.py)?$|.*\.(?:pyx|pxi|c|cpp)$|.*/__autograph_generated"
)
# A clone of a repository, such as vllm/vllm/ or peft/src/peft/.
_CHECKOUT = re.compile(r"(?:^|/)([a-z][\w-]+)(?:-main|-master)?/(?:src/|python/)?(?=([a-z]\w+)/)", re.I)
_TEST_RUNNERS = ("pytest", "pluggy", "pytest-xdist", "mock", "ipython")
_DECORATOR = re.compile(
    r"_*(?:\w+_)?(?:wrap(?:per|ped)?|inner|decorat(?:e|ed|or)|fun|fn|error_handler|insert_env_defaults)(?:_\w+)?$"
)
# These call any function of any package, so they say nothing about whose function it was.
_DISPATCHER = re.compile(
    r"torch/(?:nn/modules/module|nn/parallel/\w+|utils/_contextlib|autograd/grad_mode|(?:cuda/)?amp/autocast_mode"
    r"|_dynamo/eval_frame|_compile|_ops|distributed/elastic/.*)\.py|accelerate/(?:hooks|utils/operations)\.py"
    r"|(?:decorator|wrapt|click|typer|fire|hydra|anyio|uvloop|six|backoff|tenacity|typeguard)[/.]"
)


@dataclass(frozen=True)
class Frame:
    path: str  # with forward slashes
    line: int | None = None
    function: str = ""
    source: str = ""

    @cached_property
    def installed_path(self) -> str | None:
        """The path below site-packages."""
        return match["path"] if (match := _INSTALLED.match(self.path)) else None

    @cached_property
    def package(self) -> str | None:
        """The installed package that has this file, or the package that is being built from it."""
        if self.installed_path:
            return find_package(re.sub(r"\.[^/]*$", "", self.installed_path).replace("/", "."))
        if built := _BEING_BUILT.search(self.path):
            return find_package(built[1] or built[2])
        top = self.path.partition("/")[0]
        return find_package(top) if self.path.endswith((".pyx", ".pxi")) and is_known_module(top) else None

    @cached_property
    def checkout(self) -> str | None:
        """The package whose source tree seems to have this file, if the file is not installed."""
        if not self.is_own:
            return None
        for match in _CHECKOUT.finditer(self.path):
            if find_package(match[1]) == find_package(match[2].lower()):
                return find_package(match[1])
        return None

    @cached_property
    def is_own(self) -> bool:
        """Whether this is the user's own code."""
        typed_in = self.path in ("<string>", "<stdin>") and self.function == "<module>"
        return typed_in or not (self.package or _INTERPRETER.match(self.path))

    @property
    def is_plumbing(self) -> bool:
        """Whether this is Python itself or a test runner."""
        return self.package in _TEST_RUNNERS or not (self.package or self.is_own)

    @property
    def is_dispatcher(self) -> bool:
        return bool(self.installed_path and _DISPATCHER.match(self.installed_path))

    @property
    def is_decorator(self) -> bool:
        return bool(self.package and _DECORATOR.match(self.function))

    @property
    def is_lookup(self) -> bool:
        """Whether this frame looks up an attribute or a lazily imported module for its caller."""
        return bool(self.package) and self.function in ("__getattr__", "__getattribute__", "_get_module")

    @property
    def only_forwards(self) -> bool:
        return self.is_plumbing or self.is_dispatcher or self.is_decorator or self.is_lookup

    @property
    def location(self) -> str | None:
        if self.path in ("", "<string>", "<stdin>"):
            return None
        return self.path if self.line is None else f"{self.path}:{self.line}"


def find_raising_frame(frames: Sequence[Frame]) -> Frame | None:
    """Return the innermost frame that is not in Python itself or a test runner."""
    return next((frame for frame in reversed(frames) if not frame.is_plumbing), None)


def find_using_frame(frames: Sequence[Frame]) -> Frame | None:
    """Return the innermost frame that does more than pass a call on. It is the one that used a missing name."""
    return next((frame for frame in reversed(frames) if not frame.only_forwards), None)


def find_caller(frames: Sequence[Frame], package: str) -> str | None:
    """Return the installed package that called into `package`, or None if the user's own code did."""
    frame = find_using_frame([frame for frame in frames if frame.package != package])
    return frame.package if frame else None

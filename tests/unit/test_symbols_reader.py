"""What one release says about a symbol. Wherever the answer is definite, Python itself must agree with it."""

import ast
import importlib
import inspect
import pkgutil
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

from dlc_matrix.symbols.lazy import ExportSearch
from dlc_matrix.symbols.model import Symbol
from dlc_matrix.symbols.modules import Package
from dlc_matrix.symbols.reader import find_symbol
from dlc_matrix.symbols.source import FunctionNode, Source

LAZY_MODULE = """
    import importlib, types
    class _LazyModule(types.ModuleType):
        def __init__(self, name, path, table):
            super().__init__(name)
            self.__path__, self._table = path, table
        def __getattr__(self, name):
            for module, names in self._table.items():
                if name in names:
                    return getattr(importlib.import_module("." + module, self.__name__), name)
            raise AttributeError(name)
"""

# Each case has its files, and then the symbols by their expected state.
CASES = {
    "re-exports": (
        {
            "__init__.py": "from .a import one, two as deux\nimport os\ngone = 1\ndel gone\nlater: int",
            "a.py": "def one(x=1): pass\ndef two(y, /, *, z=1): pass\ndef hidden(): pass",
        },
        {
            "present": "one deux a a.hidden os one(x=) deux(z=)",
            "absent": "two hidden gone later b a.b one(y=) deux(y=) three(x=)",
        },
    ),
    "star imports": (
        {
            "__init__.py": "from .a import *\nfrom .b import *\nfrom .c import *",
            "a.py": "__all__ = ['one']\n__all__ += ['two']\n__all__.extend('three'.split())\none=two=three=four=1",
            "b.py": "from . import *\nfive = _six = 1",
            "c.py": "seven = 1\n__all__ = [name for name in dir() if not name.startswith('_')]",
        },
        {"present": "one two three five seven", "absent": "four _six eight"},
    ),
    "conditions": (
        {
            "__init__.py": """
                from typing import TYPE_CHECKING
                if TYPE_CHECKING:
                    from .a import typed
                try:
                    from .a import real
                except ImportError:
                    real = None
                if __name__ == "__main__":
                    script = 1
            """,
            "a.py": "typed = 1\ndef real(x=1): pass",
        },
        {"present": "real real(x=)", "absent": "typed script"},
    ),
    "a lazy module": (
        {
            "__init__.py": """
                import sys
                from typing import TYPE_CHECKING
                from .lazy import _LazyModule
                _import_structure = {"a": ["One", "Stale"]}
                try:
                    import os
                except ImportError:
                    _import_structure["dummy"] = dir()
                else:
                    _import_structure["a"].append("Two")
                if TYPE_CHECKING:
                    from .a import One, Two, Forgotten
                else:
                    sys.modules[__name__] = _LazyModule(__name__, __path__, _import_structure)
            """,
            "lazy.py": LAZY_MODULE,
            "a.py": "class One:\n    def __init__(self, x=1): pass\nTwo = Forgotten = 1",
        },
        {"present": "One Two One(x=)", "absent": "Stale Forgotten One(y=)"},
    ),
    "a generated __getattr__": (
        {
            "__init__.py": """
                import importlib
                def _attach(package, table):
                    modules = {name: module for module, names in table.items() for name in names}
                    def __getattr__(name):
                        if name in modules:
                            return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)
                        raise AttributeError(name)
                    return __getattr__, list(modules)
                __getattr__, __all__ = _attach(__name__, {"a": ["one"]})
            """,
            "a.py": "def one(x=1): pass\ntwo = 1",
        },
        {"present": "one one(x=)", "absent": "two one(y=)"},
    ),
    "tables that serve and tables that refuse": (
        {
            "__init__.py": """
                import builtins
                _names = ["bool"]
                _removed = {name: "use the built-in" for name in _names}
                _names = ["int"]
                _deprecated = {}
                _deprecated.update({name: getattr(builtins, name) for name in _names})
                _expired = {"old": ("message", None), "aging": ("message", len)}
                def __getattr__(name):
                    try:
                        value = _deprecated[name]
                    except KeyError:
                        pass
                    else:
                        return value
                    if name in _removed:
                        raise AttributeError(_removed[name])
                    if name in _expired:
                        message, value = _expired[name]
                        if value is not None:
                            return value
                    match name:
                        case "a" | "b":
                            return 1
                    raise AttributeError(name)
            """
        },
        {"present": "int aging b", "absent": "bool old c"},
    ),
    "a __getattr__ that cannot be followed": (
        {"__init__.py": "import os\nknown = 1\ndef __getattr__(name):\n    return os.environ[name]"},
        {"present": "known", "unknown": "anything"},
    ),
    "names written to globals": (
        {
            "__init__.py": "for name in ('a', 'b'):\n    globals()[f'make_{name}'] = 1",
            "open.py": "import os\nglobals().update(os.environ)",
        },
        {"present": "make_a", "absent": "make_c", "unlisted": "open.HOME"},
    ),
    "classes": (
        {
            "__init__.py": """
                import enum
                from .base import Base
                class Child(Base, dict):
                    limit = 1
                    def __init__(self):
                        self.a, self.b = 1, 2
                    class Inner:
                        x = 1
                class Colour(enum.Enum):
                    RED = 1
                class Open:
                    def __getattr__(self, name):
                        return 1
            """,
            "base.py": "class Base:\n    def run(self, fast=1): pass\n    go = run",
        },
        {
            "present": "Child.limit Child.run Child.run(fast=) Child.go(fast=) Child.Inner.x Child.items Colour.RED",
            "absent": "Child.walk Child.run(slow=) Colour.BLUE",
            "unlisted": "Open.anything",
        },
    ),
    "dataclasses": (
        {
            "__init__.py": """
                from dataclasses import dataclass, field
                from typing import ClassVar, NamedTuple
                @dataclass
                class Base:
                    a: int = 1
                @dataclass
                class Config(Base):
                    b: int = field(default=1)
                    c: int = field(default=1, init=False)
                    d: ClassVar[int] = 1
                class Plain(Config):
                    e: int = 1
                class Point(NamedTuple):
                    x: int = 1
            """
        },
        {
            "present": "Config(a=) Config(b=) Plain(b=) Point(x=)",
            "absent": "Config(c=) Config(d=) Plain(e=) Point(y=)",
        },
    ),
    "kwargs": (
        {
            "__init__.py": """
                class A:
                    def __init__(self, a=1): pass
                class B(A):
                    def __init__(self, b=1, **kwargs):
                        self.old = kwargs.pop("old", None)
                        super().__init__(**kwargs)
                def make(**options):
                    return B(**options)
                def keep(**kwargs):
                    if "never" in kwargs:
                        raise TypeError
                    return dict(kwargs)
                def strict(**kwargs):
                    kwargs.pop("one", None)
                    if kwargs:
                        raise TypeError
            """
        },
        {
            "present": "B(a=) B(old=) make(a=) strict(one=)",
            "absent": "B(c=) make(c=) keep(never=) strict(two=)",
            "unknown": "keep(anything=)",
        },
    ),
    "decorators": (
        {
            "__init__.py": """
                def deprecate_kwarg(old, new_name):
                    def decorate(function):
                        def wrapper(*args, **kwargs):
                            kwargs.pop(old, None)
                            return function(*args, **kwargs)
                        return wrapper
                    return decorate
                def _drop_token(kwargs):
                    kwargs.pop("token", None)
                def validate(function):
                    def wrapper(**kwargs):
                        _drop_token(kwargs=kwargs)
                        return function(**kwargs)
                    return wrapper
                class Trainer:
                    @deprecate_kwarg("tokenizer", new_name="processor")
                    def __init__(self, processor=None): pass
                @validate
                def download(): pass
            """
        },
        {"present": "Trainer(tokenizer=) download(token=)", "absent": "Trainer(new_name=) download(other=)"},
    ),
}

# These cannot be imported here.
UNIMPORTABLE_CASES = {
    "instance attributes": (
        {"__init__.py": "class A:\n    def __init__(self):\n        self.a, self.b = x\n        x.c = 1\none = A()"},
        {"present": "A.b one.a", "absent": "A.c"},
    ),
    "compiled modules": (
        {
            "__init__.py": "from ._core import *\nfrom . import _bare",
            "_core.cpython-311-x86_64-linux-gnu.so": "",
            "_core.pyi": """
                from typing import Any, overload
                @overload
                def add(a: int) -> int: ...
                @overload
                def add(b: str) -> str: ...
                class Array:
                    size: int
            """,
            "_bare.abi3.so": "",
        },
        {"present": "add add(a=) add(b=) Array.size _bare", "unlisted": "Any add(c=) Array.shape _bare.anything"},
    ),
    "lazy_loader": (
        {
            "__init__.py": "import lazy_loader\n__getattr__, _, _ = lazy_loader.attach(__name__, [], {'a': ['one']})",
            "a.py": "one = two = 1",
            "b/__init__.py": "import lazy_loader\n__getattr__, _, _ = lazy_loader.attach_stub(__name__, __file__)",
            "b/__init__.pyi": "from .c import three as three",
            "b/c.py": "def three(x): pass",
        },
        {"present": "one b.three b.three(x=)", "absent": "two"},
    ),
    "other Pythons": (
        {
            "__init__.py": "type Alias[T] = list[T]\nclass Box[\n    T: tuple[int],\n]:\n    def get[U](self, x): ...",
            "old.py": "try:\n    limit = 10L\nexcept ValueError, error:\n    print 'no'",
            "broken.py": "a = (",
        },
        {"present": "Alias Box.get(x=) old.limit", "absent": "Box.put", "unknown": "broken.a"},
    ),
    "other packages": (
        {"__init__.py": "from torch import nn\nclass Model(nn.Module):\n    def run(self): pass"},
        {"present": "nn Model.run", "unlisted": "Model.eval", "unknown": "nn.Linear Model(x=)"},
    ),
    "endless tables": (
        {
            "__init__.py": "def __getattr__(name):\n    table = [1] \n"
            + "    table += table\n" * 14
            + "    return [[[1 for a in table] for b in table] for c in table]",
            "cycle.py": "class A(B): pass\nclass B(A): pass\nx = y\ny = x",
        },
        {"unknown": "anything cycle.x.z", "absent": "cycle.A.z"},
    ),
}


class Directory:
    """Stands in for a wheel."""

    is_wheel = is_for_python3 = True

    def __init__(self, root):
        self.root = root

    def has_file(self, path):
        return (self.root / path).is_file()

    def has_directory(self, path):
        return (self.root / path).is_dir()

    def has_compiled_module(self, path):
        return any(self.root.glob(f"{path}.*.so"))

    def read(self, path):
        return (self.root / path).read_bytes()


def write_package(root, files):
    for name, text in files.items():
        path = root / "sample" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))


def list_expected(states):
    return {Symbol.parse(f"sample.{name}"): state for state, names in states.items() for name in names.split()}


@pytest.mark.parametrize("case", CASES | UNIMPORTABLE_CASES)
def test_the_reader_finds(case, tmp_path, monkeypatch):
    monkeypatch.setattr("dlc_matrix.symbols.modules._MAX_STEPS", 20_000)
    files, states = (CASES | UNIMPORTABLE_CASES)[case]
    write_package(tmp_path, files)
    expected = list_expected(states)
    package = Package(Directory(tmp_path), lambda *_: None, ExportSearch())
    found = {symbol: find_symbol(package, symbol) for symbol in expected}
    assert {str(one): found[one].state for one in found} == {str(one): expected[one] for one in expected}
    assert all(finding.reason for finding in found.values() if finding.state in ("unknown", "unlisted"))


def works_in_python(symbol):
    try:
        value = pkgutil.resolve_name(symbol.path)
        if symbol.keyword:
            value(*_list_required_arguments(value), **{symbol.keyword: 1})
    except (AttributeError, TypeError):
        return False
    return True


def _list_required_arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [None for one in parameters if one.default is one.empty and one.kind < one.VAR_POSITIONAL]


@pytest.mark.parametrize("case", CASES)
def test_python_agrees(case, tmp_path, monkeypatch):
    files, states = CASES[case]
    write_package(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path)
    expected = {one: state == "present" for one, state in list_expected(states).items() if "un" not in state}
    try:
        assert {symbol: works_in_python(symbol) for symbol in expected} == expected
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
            del sys.modules[name]


@pytest.mark.parametrize("module", [ast, inspect, textwrap, zipfile, importlib])
def test_functions_that_are_parsed_on_demand_keep_their_signatures(module):
    content = Path(module.__file__).read_bytes()
    source = Source(content)

    def list_signatures(statements, expand):
        for node in statements:
            if isinstance(node, FunctionNode):
                function = expand(node)
                yield node.name, [one.arg for one in ast.walk(function.args) if isinstance(one, ast.arg)]
                yield len(function.body), len(function.decorator_list)
            elif isinstance(node, ast.ClassDef | ast.If | ast.Try):
                yield from list_signatures(node.body, expand)

    whole = list(list_signatures(ast.parse(content).body, lambda node: node))
    outlined = list(list_signatures((one.node for one in source.statements), source.expand))
    assert whole
    assert all(signature in outlined for signature in whole)

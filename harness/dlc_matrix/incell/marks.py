"""The marks and the fixtures that tests may use. This plugin also loads outside a cell."""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Callable, ContextManager, Dict, Iterator, List, Optional

import pytest

from .model_hooks import ModelRecorder
from .protocol import METRIC, EventWriter, ModelRecorded, load_plugin_job, plugin_job_path

_DISABLE_VARIABLE = "DLC_MATRIX_DISABLE_MARKS"
_DESCRIPTIONS = {
    "gpus": "gpus(n): skip unless n GPUs are there",
    "requires": "requires(*requirements): skip unless these are installed, as in 'torch>=2'",
}
# Read now, since a conftest.py may clear the environment. In a cell, that may have happened before this process began.
_JOB = load_plugin_job() if os.path.exists(plugin_job_path()) else None
_EVENTS = EventWriter(_JOB) if _JOB else None
_DISABLED = (os.environ.get(_DISABLE_VARIABLE) or (_JOB.disabled_marks if _JOB else "")).replace(",", " ").split()


def pytest_configure(config: "pytest.Config") -> None:
    for name in _DISABLED:
        if name not in _DESCRIPTIONS:
            raise pytest.UsageError("{} takes gpus, requires or both, not {!r}".format(_DISABLE_VARIABLE, name))
    for name, description in _DESCRIPTIONS.items():
        if name not in _DISABLED:
            config.addinivalue_line("markers", description)


def pytest_collection_modifyitems(config: "pytest.Config", items: List["pytest.Item"]) -> None:
    checks: Dict[str, Callable[["pytest.Item"], Optional[str]]] = {"gpus": _check_gpus, "requires": _check_requirements}
    shared = {name for name in checks if _is_shared_mark(config, name)}
    for item in items:
        for name, check in checks.items():
            reason = None if name in _DISABLED else check(item)
            if reason:
                notice = " (dlc-matrix took over the project's own {} mark)".format(name) if name in shared else ""
                item.add_marker(pytest.mark.skip(reason=reason + notice))
                break


def _is_shared_mark(config: "pytest.Config", name: str) -> bool:
    """Return whether the project or another plugin registers its own mark with this name."""
    return any(
        line.partition(":")[0].partition("(")[0].strip() == name
        and line != _DESCRIPTIONS[name]
        and "dlc-matrix" not in line.lower().replace("_", "-")
        for line in config.getini("markers")
    )


@pytest.fixture
def record_metric(request: Any) -> Callable[[str, float], None]:
    """Record a number under a name, for this cell's results."""
    try:  # another plugin's fixture of this name wins, whichever plugin was loaded first
        other: Callable[[str, float], None] = request.getfixturevalue("record_metric")
    except pytest.FixtureLookupError:
        pass
    else:
        return other

    def record(name: str, value: float) -> None:
        __tracebackhide__ = True
        request.node.user_properties.append((METRIC + name, float(value)))

    return record


@pytest.fixture
def record_model(request: Any) -> Callable[..., ContextManager[None]]:
    """Record a summary of each submodule's output inside a `with` block, so that the report can compare cells."""
    try:  # another plugin's fixture of this name wins, as with record_metric
        other: Callable[..., ContextManager[None]] = request.getfixturevalue("record_model")
    except pytest.FixtureLookupError:
        pass
    else:
        return other
    recorders: Dict[str, ModelRecorder] = {}

    @contextmanager
    def record(model: Any, name: str = "model", *, tolerance: Optional[float] = None) -> Iterator[None]:
        __tracebackhide__ = True
        torch = sys.modules.get("torch")
        if not (torch and isinstance(model, torch.nn.Module)):
            raise TypeError("record_model() takes a torch.nn.Module, not a {}".format(type(model).__name__))
        if tolerance is not None and not 0 < tolerance < 1:
            raise ValueError("record_model() takes a relative tolerance between 0 and 1, not {!r}".format(tolerance))
        if not _EVENTS:  # outside a cell there is no report to record for
            yield
            return
        recorder = recorders.setdefault(name, ModelRecorder())
        try:
            with recorder.attach(model):
                yield
        finally:
            fields = {"name": str(name), "calls": recorder.calls, "truncated": recorder.truncated}
            _EVENTS.add(ModelRecorded(request.node.nodeid, dict(fields, tolerance=tolerance and float(tolerance))))

    return record


def count_needed_gpus(item: "pytest.Item") -> int:
    mark = None if "gpus" in _DISABLED else item.get_closest_marker("gpus")
    count = 0 if mark is None else mark.args[0] if mark.args else mark.kwargs.get("n", 1)
    if not isinstance(count, int) or count < 0:
        if _is_shared_mark(item.config, "gpus"):
            return 0
        raise pytest.UsageError("{}: gpus() takes a number of GPUs, not {!r}".format(item.nodeid, count))
    return count


def _check_gpus(item: "pytest.Item") -> Optional[str]:
    needed = count_needed_gpus(item)
    if needed and needed > _count_gpus():
        return "needs {} GPU{}, has {}".format(needed, "s" if needed > 1 else "", _count_gpus())
    return None


@lru_cache(maxsize=None)
def _count_gpus() -> int:
    if "DLC_MATRIX_GPUS" in os.environ:
        return int(os.environ["DLC_MATRIX_GPUS"])
    if _JOB:
        return len(_JOB.gpus)
    try:
        listing = subprocess.check_output(["nvidia-smi", "-L"], stderr=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return 0
    gpus = [line for line in listing.decode(errors="replace").splitlines() if line.startswith("GPU ")]
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return len(gpus)
    visible = 0
    for entry in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
        entry = entry.strip()
        if not (int(entry) < len(gpus) if entry.isdigit() else entry.startswith(("GPU-", "MIG-"))):
            break  # CUDA stops at the first entry that names no GPU
        visible += 1
    return min(visible, len(gpus))


def _check_requirements(item: "pytest.Item") -> Optional[str]:
    # Other projects have marks of this name whose arguments are not strings.
    for text in [arg for mark in item.iter_markers("requires") for arg in mark.args if isinstance(arg, str)]:
        try:
            reason = _check_requirement(text)
        except ValueError:
            if _is_shared_mark(item.config, "requires"):
                continue
            message = "{}: requires() takes a requirement such as 'transformers>=4.20', not {!r}"
            raise pytest.UsageError(message.format(item.nodeid, text)) from None
        if reason:
            return reason
    return None


@lru_cache(maxsize=None)
def _check_requirement(text: str) -> Optional[str]:
    # These imports are deferred, because every pytest run loads this plugin if dlc-matrix is installed.
    from packaging.requirements import Requirement

    from .distributions import get_version

    requirement = Requirement(text)
    if requirement.marker and not requirement.marker.evaluate():
        return None
    version = get_version(requirement.name)
    if version and requirement.specifier.contains(version, prereleases=True):
        return None
    return "needs {}, has {}".format(text, version or "none")

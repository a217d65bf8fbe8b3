"""The marks and the fixture that tests may use. This plugin also loads outside a cell."""

import os
import subprocess
from functools import lru_cache
from typing import Any, Callable, List, Optional

import pytest

METRIC = "metric:"


def pytest_configure(config: "pytest.Config") -> None:
    config.addinivalue_line("markers", "gpus(n): skip unless n GPUs are there")
    config.addinivalue_line("markers", "requires(*requirements): skip unless these are installed, as in 'torch>=2'")


def pytest_collection_modifyitems(items: List["pytest.Item"]) -> None:
    for item in items:
        reason = _missing_gpus(item) or _missing_package(item)
        if reason:
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture
def record_metric(request: Any) -> Callable[[str, float], None]:
    """Record a number under a name, for this cell's results."""

    def record(name: str, value: float) -> None:
        request.node.user_properties.append((METRIC + name, float(value)))

    return record


def gpus_needed(item: "pytest.Item") -> int:
    mark = item.get_closest_marker("gpus")
    count = 0 if mark is None else mark.args[0] if mark.args else mark.kwargs.get("n", 1)
    if not isinstance(count, int) or count < 0:
        raise pytest.UsageError("{}: gpus() takes a number of GPUs, not {!r}".format(item.nodeid, count))
    return count


def _missing_gpus(item: "pytest.Item") -> Optional[str]:
    needed = gpus_needed(item)
    if needed and needed > _gpus_here():
        return "needs {} GPU{}, has {}".format(needed, "s" * (needed > 1), _gpus_here())
    return None


@lru_cache(maxsize=None)
def _gpus_here() -> int:
    if "DLC_MATRIX_GPUS" in os.environ:
        return int(os.environ["DLC_MATRIX_GPUS"])
    try:
        listing = subprocess.check_output(["nvidia-smi", "-L"], stderr=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return 0
    cards = [line for line in listing.decode(errors="replace").splitlines() if line.startswith("GPU ")]
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return len(cards)
    visible = 0
    for entry in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
        entry = entry.strip()
        if not (int(entry) < len(cards) if entry.isdigit() else entry.startswith(("GPU-", "MIG-"))):
            break  # CUDA stops at the first entry that names no card
        visible += 1
    return min(visible, len(cards))


def _missing_package(item: "pytest.Item") -> Optional[str]:
    # Other projects have marks of this name that take other things than text.
    for text in [arg for mark in item.iter_markers("requires") for arg in mark.args if isinstance(arg, str)]:
        try:
            reason = _unmet(text)
        except ValueError:
            message = "{}: requires() takes a requirement such as 'transformers>=4.20', not {!r}"
            raise pytest.UsageError(message.format(item.nodeid, text)) from None
        if reason:
            return reason
    return None


@lru_cache(maxsize=None)
def _unmet(text: str) -> Optional[str]:
    # Imported late: every pytest run beside dlc-matrix loads this plugin.
    from packaging.requirements import Requirement

    from .versions import version_of

    requirement = Requirement(text)
    if requirement.marker and not requirement.marker.evaluate():
        return None
    version = version_of(requirement.name)
    if version and requirement.specifier.contains(version, prereleases=True):
        return None
    return "needs {}, has {}".format(text, version or "none")

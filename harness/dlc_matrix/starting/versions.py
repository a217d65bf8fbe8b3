"""The two ends of what a repository allows, as axes."""

from collections.abc import Sequence

from packaging.specifiers import SpecifierSet

from dlc_matrix.catalog.frameworks import DEFAULT_PYTHON, nearest_version, published
from dlc_matrix.catalog.tables import minor_of, numbers
from dlc_matrix.matrix.versions import LATEST
from dlc_matrix.projects.model import Dependency

_PYTHONS = [f"3.{minor}" for minor in range(6, 15)]
_OLDEST_MAINTAINED_PYTHON = (3, 10)
# Older releases install, but break with today's NumPy and tokenizers; they need an `as-of`.
_FLOORS = {"torch": (2, 3), "tensorflow": (2, 18), "transformers": (4, 41)}
_BRING_TORCH = {
    *("accelerate", "deepspeed", "lightning", "peft", "pytorch-lightning", "sentence-transformers", "timm"),
    *("torchaudio", "torchmetrics", "torchvision", "trl"),
}


def axes_for(needs: Sequence[Dependency], requires_python: str) -> tuple[dict[str, str | list[str]], list[str]]:
    """The axes, and notes on what they leave out."""
    allowed = [python for python in _PYTHONS if SpecifierSet(requires_python).contains(f"{python}.99")] or _PYTHONS
    asked = [one.requirement for one in needs if not one.constraint]
    names = {r.name for r in asked} | {"torch" for r in asked if r.name in _BRING_TORCH or "torch" in r.extras}
    packages = [*[name for name in ("torch", "tensorflow") if name in names][:1], *names & {"transformers"}]
    if not packages:
        recent = [python for python in allowed if numbers(python) >= _OLDEST_MAINTAINED_PYTHON] or allowed
        return {"python": list(dict.fromkeys([recent[0], nearest_version(DEFAULT_PYTHON, recent)]))}, []
    usable = [python for python in allowed if all(_releases(name, needs, python) for name in packages)]
    python = nearest_version(DEFAULT_PYTHON, usable or allowed)
    axes: dict[str, str | list[str]] = {"python": python}
    notes = []
    for name in packages:
        specifier, releases = _specifier(name, needs, python), _releases(name, needs, python)
        recent = [version for version in releases if numbers(version) >= _FLOORS[name]] or releases
        if not recent:  # newer than the tables
            axes[name] = [str(specifier) or LATEST]
            continue
        oldest = [version for version in recent if minor_of(version) == minor_of(recent[0])][-1]
        axes[name] = list(dict.fromkeys([oldest, LATEST if specifier.contains("9999") else recent[-1]]))
        if recent != releases:
            notes.append(f"{name} {oldest} is a starting point: on Python {python} the project allows {releases[0]}.")
    if notes:
        notes.append("To test a release that old, add as-of = YYYY-MM-DD, a day soon after it came out.")
    return axes, notes


def _specifier(name: str, needs: Sequence[Dependency], python: str) -> SpecifierSet:
    cell = {"python_version": python, "python_full_version": f"{python}.99", "sys_platform": "linux"}
    requirements = [one.requirement for one in needs if one.requirement.name == name]
    holding = [r for r in requirements if not r.marker or r.marker.evaluate({**cell, "platform_system": "Linux"})]
    return SpecifierSet(",".join(str(r.specifier) for r in holding))


def _releases(name: str, needs: Sequence[Dependency], python: str) -> list[str]:
    def runs(pythons: str) -> bool:  # transformers has its oldest, and a framework each that it has wheels for
        return numbers(python) >= numbers(pythons) if name == "transformers" else python in pythons.split()

    specifier = _specifier(name, needs, python)
    return [row["version"] for row in published(name) if runs(row["python"]) and specifier.contains(row["version"])]

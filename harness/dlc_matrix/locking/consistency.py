"""Finds stored pins that contradict what they were resolved from, as a bad merge of the lock can leave them."""

from collections import Counter

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dlc_matrix.locking.model import Inputs, Pins
from dlc_matrix.matrix.versions import fits


def find_contradiction(inputs: Inputs, pins: Pins) -> str | None:
    """Describe the first contradiction. Requirements with markers are not checked."""
    for name, count in Counter(pin.name for pin in pins).items():
        if count > 1:
            return f"it pins {name} more than once"
    by_name = {pin.name: pin for pin in pins}
    overridden = {canonicalize_name(Requirement(text).name) for text in inputs.overrides}
    for text in (*inputs.requires, *inputs.constraints, *inputs.overrides):
        requirement = Requirement(text)
        name = canonicalize_name(requirement.name)
        if requirement.marker or name in inputs.without or (name in overridden and text not in inputs.overrides):
            continue
        pin = by_name.get(name)
        if pin is None and text in inputs.requires:
            return f"it has no pin for {text}"
        if pin and ((requirement.url and not pin.url) or not fits(pin.version, str(requirement.specifier))):
            return f"it pins {pin}, but the cell needs {text}"
    return next(
        (f"it pins {by_name[name]}, which the cell leaves out" for name in inputs.without if name in by_name), None
    )

"""Compares the outcomes in a cell's JUnit report with those in pytest's own."""

from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

# From worst to best. A test with several entries, such as a failure and an error in teardown, gets the worst.
_OUTCOMES = {"failure": "failed", "error": "error", "skipped": "skipped"}
# dlc-matrix reports deviations, gates and a cell that did not run as cases of this class.
_HARNESS_CLASS = "dlc-matrix"


def read_outcomes(report: Path) -> dict[str, str]:
    """The outcome of each test. pytest writes no report when it cannot start."""
    if not report.exists():
        return {}
    elements: dict[str, set[str]] = {}
    for case in ElementTree.parse(report).iter("testcase"):
        if case.get("name") and case.get("classname") != _HARNESS_CLASS:
            test = f"{case.get('classname', '')}::{case.get('name')}".removeprefix("::")
            elements.setdefault(test, set()).update(child.tag for child in case)
    return {
        test: next((outcome for tag, outcome in _OUTCOMES.items() if tag in tags), "passed")
        for test, tags in elements.items()
    }


def differences(cell: Mapping[str, str], plain: Mapping[str, str], *, green: bool, plain_exit: int) -> list[str]:
    """One line for each test that differs, and one if only one of the two runs succeeded."""
    found = [
        f"{test}: {cell.get(test, 'absent')} in the cell, {plain.get(test, 'absent')} in plain pytest"
        for test in sorted(cell.keys() | plain.keys())
        if cell.get(test) != plain.get(test)
    ]
    # pytest also exits with 0 when every test is skipped, which is by design not green in a cell.
    if green != (plain_exit == 0 and "passed" in plain.values()):
        found.append(f"the cell is {'green' if green else 'red'}, and the plain run exited with {plain_exit}")
    return found

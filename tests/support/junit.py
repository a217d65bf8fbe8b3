"""Reads a JUnit report as a CI service would."""

from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import xmlschema

# The schema is not part of the repository. If it is present, it validates every report that a test reads.
SCHEMA = Path(__file__).parents[3] / "shared/reference/junit/junit-10.xsd"


@cache
def schema():
    return xmlschema.XMLSchema(SCHEMA) if SCHEMA.exists() else None


class Report:
    def __init__(self, content, *, ours=True):
        self.root = ElementTree.fromstring(content)
        if ours and schema():
            schema().validate(self.root)
        self.properties = {p.get("name"): p.get("value") for p in self.root.iter("property")}
        self.cases = {f"{case.get('classname')}::{case.get('name')}": case for case in self.root.iter("testcase")}

    @property
    def outcomes(self):
        return {name: _outcome(case) for name, case in self.cases.items()}

    @property
    def red(self):
        return bool({"failure", "error"} & set(self.outcomes.values()))

    def message(self, name):
        return self.cases[name][0].get("message")


def _outcome(case):
    return next((child.tag for child in case if child.tag in ("failure", "error", "skipped")), "passed")

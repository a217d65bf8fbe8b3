"""The words and commands that every report uses for a failure."""

import re
import shlex

from dlc_matrix.analysis.causes import Cause, Finding
from dlc_matrix.analysis.explanation import Explanation
from dlc_matrix.results.diagnosis import Diagnosis
from dlc_matrix.results.model import OWN, Status
from dlc_matrix.results.origin import Origin
from dlc_matrix.runtimes.registry import uses_lock
from dlc_matrix.util.text import join_names, pluralize

_MOST_NAMES = 2
# Apart from `reports`, so that a look at one failure leaves the whole run to compare with.
AGAIN = "again"
_BLAMED = {"host": "this host", "image": "the image", "test": "the test", "versions": "the versions"}
_ENDINGS = {
    Status.CRASHED: ("crashes", "crash"),
    Status.TIMED_OUT: ("times out", "time out"),
    Status.BUILD_FAILED: ("does not build", "do not build"),
    Status.NOT_RUN: ("did not run", "did not run"),
}


def sentence_of(finding: Finding) -> str:
    several = len(finding.tests or finding.cells) > 1
    verb = _ENDINGS.get(finding.status, ("fails", "fail"))[several] + " in this way" * bool(finding.otherwise)
    if finding.tests:
        names = list(dict.fromkeys(map(short_name, finding.tests)))
        rest = len(finding.tests) - len(names[:_MOST_NAMES])
        subject = join_names([*names[:_MOST_NAMES], *[f"{rest} more"] * bool(rest)])
    else:
        subject = pluralize(len(finding.cells), "cell")
    suspects = finding.suspects
    if finding.tests and finding.otherwise and not finding.passing:
        total = len(finding.cells) + finding.otherwise
        return f"{subject} {verb} in {len(finding.cells)} of {total} cells, and in another way in the rest"
    if suspects and (finding.tests or suspects.rule):
        return f"{subject} {verb} {suspects.when}"
    return f"{subject} {verb}" + (f": {suspects.why_not}" if suspects and suspects.why_not else "")


def evidence_of(finding: Finding) -> str:
    """How much the sentence stands on."""
    if not (finding.suspects and finding.suspects.rule):
        return ""
    otherwise = f"; another cause hides it in {finding.otherwise}" * bool(finding.otherwise)
    tally = f"Seen in {pluralize(len(finding.cells), 'cell')}, and absent from {finding.passing}{otherwise}."
    return f"{tally} {finding.suspects.doubt}".strip()


def short_name(test: str) -> str:
    address, bracket, parameters = test.partition("[")
    if address.startswith("command::"):
        return f"`{parameters[:-1][:60]}`"
    return (address.rpartition("::")[2] + bracket + parameters)[:120]


def title_of(cause: Cause) -> str:
    return cause.message[:300] or "no message"


def blame_of(diagnosis: Diagnosis) -> str:
    return f"{diagnosis.kind}, down to {_BLAMED[diagnosis.blame]}"


def lead_of(explanation: Explanation) -> str | None:
    """The one sentence, if there is a failure to tell of."""
    return next((sentence_of(found) for cause in explanation.causes for found in cause.findings), None)


def commands_of(finding: Finding, origin: Origin | None) -> dict[str, str]:
    """By what each is for. Nothing is known of how another tool's reports came to be."""
    if origin is None or finding.suspects is None or finding.cells[0] not in origin.planned:
        return {}
    options = ["-f", origin.file] * (origin.file != "matrix.toml") + ["--strict"] * origin.strict
    options += ["--runtime", origin.runtime] if origin.runtime else []
    options += [word for replacement in origin.replacements for word in ("--with", replacement)]
    narrowed = _pytest_words(origin, _choice_of(finding))
    # A gate fails without its metric, so `run` keeps the tests that record it. `bisect` allows for that itself.
    tail = _pytest_words(origin, []) if finding.gated else narrowed
    if not uses_lock(origin.runtime):  # whose cell is made on the spot, and has no id to be named by
        return {"repeat": shlex.join(["dlc-matrix", "run", *options, "--out", f"reports/{AGAIN}", *tail])}
    commands = {"repeat": ["run", finding.cells[0], *finding.baselines, *options, "--out", f"reports/{AGAIN}", *tail]}
    # A bisection runs one cell, which has nothing to drift from.
    if (gap := finding.suspects.gap) and finding.status is not Status.BUILD_FAILED and not finding.baselines:
        ends = ["--package", gap.package, "--good", gap.good, "--bad", gap.bad]
        commands["bisect"] = ["bisect", gap.cell, *ends, *options, *narrowed]
    return {purpose: shlex.join(["dlc-matrix", *words]) for purpose, words in commands.items()}


def _pytest_words(origin: Origin, choice: list[str]) -> list[str]:
    chosen = [*origin.pytest_args, *choice * (list(origin.pytest_args[-2:]) != choice)]
    return ["--", *chosen] if chosen else []


def _choice_of(finding: Finding) -> list[str]:
    """By -k: a node id would add to the matrix's `tests`, not choose among them."""
    test = finding.tests[0] if finding.tests else ""
    if test.startswith((f"{OWN}::", "command")) or "::" not in test:
        return []
    name = short_name(test)
    name = name if re.fullmatch(r"[\w+.\[\]-]+", name) else name.partition("[")[0]
    return ["-k", name] if re.fullmatch(r"\w[\w+.\[\]-]*", name) else []

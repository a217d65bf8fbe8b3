"""Attributing a failure to versions, and the sentence that reports it."""

import itertools
import shlex
from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from packaging.version import Version

from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.reports.text import describe_evidence, describe_finding, describe_main_finding, suggest_commands
from dlc_matrix.results.model import Case, Outcome, Reason, Status
from support.results import cell, explained, failed, passed, skipped

TEST = "t.py::test_it"
AXES = {
    "torch": ["1.13.1", "2.2.0", "2.10.0"],
    "python": ["3.9", "3.10", "3.12"],
    "transformers": ["4.9.0", "4.57.6", "5.0.0", "5.27.1"],
    "env.MODE": ["a", "b", "c"],
}
EVERY_CELL = [dict(zip(AXES, values, strict=True)) for values in itertools.product(*AXES.values())]


def run(cells, fails):
    return [cell(axes, failed(TEST) if fails(axes) else passed(TEST)) for axes in cells]


def findings(*results):
    return [finding for cause in explained(*results).causes for finding in cause.findings]


def product(**axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def true_of(terms, axes):
    """An implementation that is independent of the code under test."""

    def one(name, sign, value):
        if sign in ("==", "!="):
            return (axes[name] == value) == (sign == "==")
        return Version(axes[name]) >= Version(value) if sign == ">=" else Version(axes[name]) <= Version(value)

    return all(one(*term) for term in terms)


def stated(finding):
    rules = [finding.attribution.rule, *finding.attribution.alternatives] if finding.attribution.rule else []
    return [[(term.name, term.sign, term.value) for term in rule] for rule in rules]


terms = st.sampled_from(
    [
        (name, sign, value)
        for name in AXES
        for value in AXES[name]
        for sign in (["=="] if "." in name else ["==", ">=", "<="])
    ]
)
matrices = st.lists(st.sampled_from(range(len(EVERY_CELL))), min_size=2, max_size=40, unique=True).map(
    lambda places: [EVERY_CELL[place] for place in places]
)


@given(matrices, st.lists(terms, min_size=1, max_size=2))
def test_attribution_finds_a_planted_rule_or_an_equally_simple_equivalent(cells, planted):
    assume(len({true_of(planted, axes) for axes in cells}) == 2)
    [finding] = findings(*run(cells, lambda axes: true_of(planted, axes)))
    assert stated(finding)
    for rule in stated(finding):
        assert len(rule) <= len(planted)
        assert [true_of(rule, axes) for axes in cells] == [true_of(planted, axes) for axes in cells]
    if len(planted) == 1:
        assert planted[0][0] in [rule[0][0] for rule in stated(finding)]


@given(matrices, st.data())
def test_no_reported_rule_is_contradicted_by_a_cell(cells, data):
    outcomes = [data.draw(st.sampled_from([passed, failed, skipped])) for _ in cells]
    for finding in findings(*(cell(axes, make(TEST)) for axes, make in zip(cells, outcomes, strict=True))):
        assert ("exactly" in describe_finding(finding)) == bool(stated(finding))
        for rule, (axes, make) in itertools.product(stated(finding), zip(cells, outcomes, strict=True)):
            assert make is skipped or true_of(rule, axes) == (make is failed)


@pytest.mark.parametrize(
    ("fails", "words"),
    [
        (lambda c: c["transformers"] >= "5", "exactly when transformers is 5.0.0 or later"),
        (lambda c: c["python"] != "3.12", "exactly when python is 3.10 or earlier"),
        (lambda c: c["torch"] == "2.2.0", "exactly when torch is 2.2.0"),
        (lambda c: c["env.MODE"] != "b", "exactly when MODE is not b"),
        (lambda c: c["transformers"] in ("4.57.6", "5.0.0"), "exactly when transformers is from 4.57.6 to 5.0.0"),
        (
            lambda c: c["torch"] == "1.13.1" and c["transformers"] >= "5",
            "exactly when torch is 1.13.1 and transformers is 5.0.0 or later",
        ),
        (lambda c: True, "in all 108 cells with a result for it"),
        (
            lambda c: (c["torch"] == "2.2.0") != (c["python"] == "3.9"),
            "in 48 cells and not in 60: "
            "no value, threshold or pair of them separates the failing cells from the passing ones",
        ),
    ],
)
def test_the_sentence_describes_the_failing_cells(fails, words):
    [finding] = findings(*run(EVERY_CELL, fails))
    assert describe_finding(finding) == f"test_it fails {words}"
    assert not finding.attribution.alternatives


def test_correlated_axes_are_both_named_and_the_suggested_cell_is_feasible():
    cells = [{"torch": "2.8.0", "cuda": "12.8"}, {"torch": "2.9.0", "cuda": "13.0"}]
    [finding] = findings(*run(cells, lambda axes: axes["torch"] == "2.8.0"))
    # torch 2.8.0 has no build for CUDA 13.0.
    assert describe_evidence(finding).endswith(
        'also fit "cuda is 12.8"; a cell with torch 2.9.0 and cuda 12.8 would decide.'
    )
    untried = cell({"torch": "2.9.0", "cuda": "12.8"}, skipped(TEST), passed())
    [finding] = findings(*run(cells, lambda axes: axes["torch"] == "2.8.0"), untried)
    assert describe_evidence(finding).endswith(f"a result from {untried.id} would decide.")


def test_ties_prefer_the_package_that_the_error_names():
    error = failed(message="ModuleNotFoundError: No module named 'sklearn.utils.metadata_routing'")
    old, new = {"python": "3.10", "scikit-learn": "1.0.2"}, {"python": "3.12", "scikit-learn": "1.8.0"}
    [cause] = explained(cell(old, error), cell(new, passed(TEST))).causes
    assert describe_finding(cause.findings[0]) == "test_it fails exactly when scikit-learn is 1.0.2"
    assert 'also fit "python is 3.10"' in describe_evidence(cause.findings[0])
    assert cause.diagnosis.cause.startswith("The installed scikit-learn has no module sklearn.utils.metadata_routing")


@pytest.mark.parametrize("is_axis", [True, False])
def test_ties_prefer_the_package_that_the_traceback_blames(is_axis):
    message = "AttributeError: GPT2Tokenizer has no attribute byte_encoder"
    text = (
        "Traceback (most recent call last):\n"
        '  File "t.py", line 3, in test_it\n    tokenizer.byte_encoder\n'
        '  File "/env/site-packages/transformers/tokenization_utils_base.py", line 1291, in __getattr__\n'
        f"    raise AttributeError(message)\n{message}"
    )

    def make(torch, cuda, transformers, case):
        axes = {"torch": torch, "transformers": transformers} if is_axis else {"torch": torch}
        return cell(axes, case, installed={"cuda": cuda, "transformers": transformers})

    red = make("9.0.0", "13.2", "5.27.1", Case(TEST, Outcome.FAILED, message=message, text=text))
    result = explained(make("2.9.0", "12.8", "4.57.1", passed(TEST)), red)
    [finding] = result.causes[0].findings
    assert describe_main_finding(result) == (
        "test_it fails exactly when transformers is 5.27.1, but other differences between the cells fit as well"
    )
    assert finding.attribution.bisect_range.package == "transformers"
    assert 'also fit "torch is 9.0.0"' in describe_evidence(finding)


def test_no_cuda_build_is_suggested_for_a_release_that_the_tables_do_not_know():
    cells = [{"torch": "8.0.0", "cuda": "11.7"}, {"torch": "9.0.0", "cuda": "13.2"}]
    [finding] = findings(*run(cells, lambda axes: axes["torch"] == "9.0.0"))
    assert describe_evidence(finding).endswith("no known build has one without the other.")


def test_attribution_uses_installed_versions_instead_of_requested_ones():
    substitute = {"deviations": (Deviation("cuda", "11.8", "12.1"),), "installed": {"cuda": "12.1"}}
    [finding] = findings(cell({"cuda": "11.8"}, failed(), **substitute), cell({"cuda": "12.1"}, passed(TEST)))
    assert "cells have the same versions" in describe_finding(finding)
    latest = cell({"transformers": "latest"}, failed(), installed={"transformers": "5.27.1"})
    [finding] = findings(latest, cell({"transformers": "4.57.6"}, passed(TEST)))
    assert describe_finding(finding) == "test_it fails exactly when transformers is 5.27.1"


def test_an_indirect_dependency_is_named_when_no_axis_explains_the_failure():
    cells = product(torch=["2.1.0", "2.2.0"], python=["3.9", "3.10"])
    numpy = ["1.26.4", "2.0.2", "2.2.6", "1.26.4"]
    results = [
        cell(axes, failed() if version > "2" else passed(TEST), installed={"numpy": version})
        for axes, version in zip(cells, numpy, strict=True)
    ]
    assert describe_finding(*findings(*results)) == "test_it fails exactly when numpy is 2.0.2 or later"


def test_two_causes_in_one_test_get_a_rule_each():
    messages = {"4.0.0": "KeyError: 'a'", "5.0.0": None, "6.0.0": "ValueError: no"}
    results = [cell({"x": v}, failed(message=m) if m else passed(TEST)) for v, m in messages.items()]
    assert sorted(map(describe_finding, findings(*results))) == [
        "test_it fails in this way exactly when x is 4.0.0",
        "test_it fails in this way exactly when x is 6.0.0",
    ]


def test_failures_with_one_cause_are_grouped_but_bare_assertions_are_not():
    gone = "ModuleNotFoundError: No module named 'scipy'"
    cases = [failed(f"t.py::test_{n}", gone, f"E   {gone}") for n in range(5)] + [failed("t.py::a"), failed("t.py::b")]
    explanation = explained(cell({"x": "1.0"}, *cases))
    assert [len(cause.findings[0].tests) for cause in explanation.causes] == [5, 1, 1]
    assert describe_finding(explanation.causes[0].findings[0]).startswith("test_0, test_1 and 3 more fail in")
    assert "scipy" in explanation.results[0].diagnosis.cause


def test_a_collection_error_is_compared_with_the_cells_that_ran_the_file():
    broken = cell({"x": "2.0"}, Case("t.py", Outcome.ERROR, message="in collect: ImportError"))
    assert describe_finding(*findings(broken, cell({"x": "1.0"}, passed()))) == "t.py fails exactly when x is 2.0"


def test_a_cell_that_does_not_build_is_attributed_and_one_that_did_not_run_is_not():
    def stopped(version, status, code):
        return replace(cell({"x": version}), status=Status(status), reason=Reason(code, code), versions={})

    results = [cell({"x": "1.0.0"}, passed()), stopped("2.0.0", "build-failed", "conflict")]
    assert list(map(describe_finding, findings(*results, stopped("3.0.0", "not-run", "no-gpu")))) == [
        "1 cell does not build exactly when x is 2.0.0",
        "1 cell did not run",
    ]
    assert describe_finding(*findings(results[1])) == "1 cell does not build"
    twin = replace(stopped("1.0.0", "build-failed", "conflict"), id="twin")
    assert describe_finding(*findings(results[0], twin)).startswith("1 cell does not build: no value, threshold")


def test_the_commands_repeat_the_run_and_bisect_the_gap():
    results = run(product(transformers=["4.1.0", "4.9.0", "5.0.0", "5.1.0"]), lambda axes: axes["transformers"] > "5")
    explanation = explained(*results, file="my matrix.toml", runtime="venv")
    options = "-f 'my matrix.toml' --runtime venv"
    assert suggest_commands(explanation.causes[0].findings[0], explanation.metadata) == {
        "repeat": f"dlc-matrix run transformers5.0.0 {options} --out reports/again -- -k test_it",
        "bisect": "dlc-matrix bisect transformers5.0.0 --package transformers --good 4.9.0 --bad 5.0.0 "
        f"{options} -- -k test_it",
    }


@pytest.mark.parametrize(
    ("given", "suggested"),
    [
        ("-x tests", "-x tests -k test_it"),
        ("-k 'not slow' -m fast tests", "-m fast tests -k 'test_it and (not slow)'"),
        ("'-ka or b'", "-k 'test_it and (a or b)'"),
        ("-k=a --keep-duplicates", "--keep-duplicates -k 'test_it and (a)'"),
        ("-k a -k b", "-k 'test_it and (b)'"),
        ("-k ''", "-k test_it"),
        ("-k test_it", "-k test_it"),
        ("-k 'test_it and (not slow)'", "-k 'test_it and (not slow)'"),
    ],
)
def test_the_commands_keep_the_keyword_expression_of_the_run(given, suggested):
    results = run(product(transformers=["4.1.0", "5.0.0"]), lambda axes: axes["transformers"] > "5")
    explanation = explained(*results, pytest_args=tuple(shlex.split(given)))
    commands = suggest_commands(explanation.causes[0].findings[0], explanation.metadata)
    assert {purpose: command.partition(" -- ")[2] for purpose, command in commands.items()} == {
        "repeat": suggested,
        "bisect": suggested,
    }


@pytest.mark.parametrize(
    ("test", "selected"),
    [
        ("commands/test_run.py::test_it", True),
        ("command_test.py::test_it", True),
        ("command::1[make]", False),
        ("command1::test_it", False),
        ("command12.tests.test_run::test_it", False),
    ],
)
def test_the_commands_select_a_test_of_pytest_but_not_a_case_of_a_command(test, selected):
    explanation = explained(cell({"x": "1.0.0"}, failed(test)))
    commands = suggest_commands(explanation.causes[0].findings[0], explanation.metadata)
    assert (" -k " in commands["repeat"]) is selected


def unbuilt(axes, **rest):
    return cell(axes, status=Status.BUILD_FAILED, reason=Reason("conflict", "no"), versions={}, **rest)


SIX = {"python": "3.11", "six": "1.16.0"}
RAN = {"installed": {"python": "3.11.7", "cuda": "12.8", "project": "1.0"}, "pins": {"six": "1.16.0"}}
SUBSTITUTED = {**RAN, "deviations": (Deviation("base", "ubuntu:22.04", "debian:12"),)}


@pytest.mark.parametrize(
    ("shared", "six", "failing", "passing"),
    [
        ({"python": "3.11"}, "1.99.0", {}, RAN),
        ({"python": "3.11"}, "1.99", {}, RAN),
        ({}, "1.99.0", {"pins": {"six": "1.99.0"}}, RAN),
        ({"cuda": "12.8.1"}, "1.99.0", {}, RAN),
        ({"os": "ubuntu22.04"}, "1.99.0", {}, SUBSTITUTED),
        ({}, "1.99.0", {}, SUBSTITUTED),
        ({"lib": "==1.0"}, "1.99.0", {}, {"pins": {"six": "1.16.0", "lib": "1.0.0"}}),
        ({"torch": "2.8.0+cpu"}, "1.99.0", {}, {"pins": {"six": "1.16.0", "torch": "2.8.0+cpu"}}),
    ],
)
def test_a_cell_that_does_not_build_is_not_blamed_on_what_all_cells_ask_for(shared, six, failing, passing):
    results = unbuilt({**shared, "six": six}, **failing), cell({**shared, "six": "1.16.0"}, passed(), **passing)
    assert stated(*findings(*results)) == [[("six", "==", six)]]


def test_installed_versions_do_not_explain_a_failed_build():
    twin = unbuilt(SIX, id="twin", pins=RAN["pins"])
    assert stated(*findings(twin, cell(SIX, passed(), **RAN))) == []


def test_a_python_that_does_not_build_is_still_named():
    results = unbuilt({**SIX, "python": "3.13"}), cell(SIX, passed(), **RAN)
    assert stated(*findings(*results)) == [[("python", "==", "3.13")]]


def test_a_default_value_equals_the_same_value_given_explicitly():
    results = cell({"x": "1"}, failed()), replace(cell({"x": "2"}, passed(TEST)), axes={"x": "2", "os": "ubuntu22.04"})
    assert stated(*findings(*results)) == [[("x", "==", "1")]]


@pytest.mark.parametrize(
    ("one", "other", "lines", "causes"),
    [
        ("RuntimeError: job qwertyui failed", "RuntimeError: job asdfghjk failed", (3, 3), 1),
        ("RuntimeError: job a1b2c3 failed", "RuntimeError: job 9f8e7d failed", (None, None), 1),
        ("assert 'qwerty' == 'a'", "AssertionError: assert 'asdfgh' == 'b'", (3, 3), 1),
        ("assert 'qwerty' == 'a'", "assert 'asdfgh' == 'a'", (3, 4), 2),
        ("RuntimeError: job qwertyui failed", "RuntimeError: job asdfghjk failed", (3, 4), 2),
        ("RuntimeError: job qwertyui failed", "ValueError: job asdfghjk failed", (3, 3), 2),
        ("RuntimeError: the job failed", "RuntimeError: no data was found", (3, 3), 2),
    ],
)
def test_failures_are_grouped_by_cause(one, other, lines, causes):
    cases = [
        failed(TEST, message, f"t.py:{line}: " if line else "")
        for message, line in zip((one, other), lines, strict=True)
    ]
    sentences = [
        describe_finding(found) for found in findings(*(cell({"x": str(n)}, case) for n, case in enumerate(cases)))
    ]
    once = "test_it fails in both cells with a result for it"
    twice = "test_it fails in this way in 1 of 2 cells, and in another way in the rest"
    assert sentences == ([once] if causes == 1 else [twice, twice])

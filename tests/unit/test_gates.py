"""Metrics and the gates that check them."""

import math

import pytest
from msgspec import structs

from dlc_matrix.analysis.metrics import read_metrics
from dlc_matrix.errors import MatrixError
from dlc_matrix.matrix.gates import Metric
from dlc_matrix.matrix.selection import assign_baselines
from dlc_matrix.reports.junit import JunitRenderer
from dlc_matrix.reports.text import suggest_commands
from dlc_matrix.results.model import Reason, Status
from dlc_matrix.results.store import load_result, render_result
from support.junit import Report
from support.matrices import cells, only_cell
from support.results import cell, explained, failed, passed


def gates(text):
    return only_cell(f"gates = [{{ metric = 'loss', {text} }}]").settings.gates


@pytest.mark.parametrize(
    ("gate", "value", "complaint"),
    [
        ("max = 0.5", 0.5, None),
        ("max = 0.5", 0.51, "is 0.51, over the maximum of 0.5"),
        ("min = 0", -0.1, "under the minimum of 0"),
        ("min = 0, max = 1e-3", 0.0, None),
        ("value = 0.3, tolerance = 0.1", 0.4, None),
        ("value = 0.3, tolerance = 0.1", 0.19, "more than 0.1 from 0.3"),
        ("value = -200, tolerance = '1%'", -202, None),
        ("value = -200, tolerance = '1%'", -203, "more than 1% from -200"),
        ("value = 0, tolerance = 0", 1e-30, "more than 0 from 0"),
        ("max = 1", math.nan, "is nan"),
        ("min = 1", math.inf, "is inf"),
        ("max = 1, test = 'test_ok'", 0, None),
        ("max = 1, test = 't.py'", 0, None),
        ("max = 1, test = 'test_ok[a-1]'", 0, None),
        ("max = 1, test = '*::test_o*'", 0, None),
        ("max = 1, test = 'test_o'", 0, "missing: the metric loss; only tests other than"),
    ],
)
def test_a_gate_is_reported_as_a_test_case_and_can_fail_the_cell(gate, value, complaint):
    explanation = explained(cell({}, passed("t.py::test_ok[a-1]", loss=value), gates=gates(gate)))
    [result] = explanation.results
    report = Report(JunitRenderer().render_cell(result))
    [name] = [name for name in report.cases if "gate[" in name]
    assert (result.status, explanation.code, report.red) == (("failed", 1, True) if complaint else ("passed", 0, False))
    assert complaint is None or complaint in report.message(name)
    assert len(report.cases) == 2


def test_a_missing_metric_fails_and_a_similar_name_is_suggested():
    [result] = explained(cell({}, passed(los=0.1), gates=gates("max = 1"))).results
    assert (result.reason.code, result.gate_cases[0].message) == (
        "gates-failed",
        'missing: the metric loss; did you mean "los"?',
    )


def test_a_gate_checks_the_last_value_of_every_test_that_records_the_metric():
    falling = structs.replace(passed("a"), metrics=(("loss", 9.0), ("loss", 0.1)))
    assert explained(cell({}, falling, gates=gates("max = 1"))).code == 0
    assert explained(cell({}, passed("b", loss=2), falling, gates=gates("max = 1"))).code == 1


def test_a_gate_never_makes_a_failing_cell_pass_and_respects_allow_failure():
    crashed = cell({}, passed(loss=0), gates=gates("max = 1"), status=Status.CRASHED, reason=Reason("crashed", "x"))
    assert explained(crashed).results[0].status == "crashed"
    assert explained(cell({}, passed(loss=0), failed(), gates=gates("max = 1"))).code == 1
    allowed = explained(cell({}, passed(loss=2), gates=gates("max = 1"), allow_failure=True))
    assert (allowed.results[0].status, allowed.code) == ("failed", 0)


@pytest.mark.parametrize(
    ("baseline", "status", "message"),
    [
        ([passed(loss=1.0)], "passed", ""),
        ([passed(loss=0.9)], "failed", "more than 5% from the 0.9 of x1"),
        ([passed(loss=math.nan)], "failed", "from the nan of x1"),
        ([passed()], "failed", "missing: loss of t.py::test_ok, which this cell recorded but x1 did not"),
        (
            [passed(loss=1.0), passed("gone", loss=1.0)],
            "failed",
            "missing: loss of gone, which x1 recorded but this cell did not",
        ),
        (None, "partial", "not compared: x1 has not run"),
    ],
)
def test_a_drift_gate_compares_with_the_baseline(baseline, status, message):
    drifting = cell({"x": "2"}, passed(loss=1.04), gates=gates("drift = '5%', baseline = 'x1'"))
    result = explained(drifting, *([cell({"x": "1"}, *baseline)] if baseline else [])).results[0]
    assert result.status == status
    assert message in result.gate_cases[0].message


def test_drift_is_evaluated_once_the_baseline_is_available(tmp_path):
    [alone] = explained(cell({"x": "2"}, passed(loss=1.0), gates=gates("drift = 0.1, baseline = 'x1'"))).results
    (tmp_path / "result.json").write_text(render_result(alone))
    assert load_result(tmp_path / "result.json") == alone
    for value, status in ((1.0, "passed"), (2.0, "failed")):
        result = explained(alone, cell({"x": "1"}, passed(loss=value))).results[0]
        assert (result.status, result.deviations) == (status, ())


def test_the_repeat_command_of_a_drift_includes_its_baseline():
    drifting = cell({"x": "2"}, passed(loss=2.0), gates=gates("drift = 0.1, baseline = 'x1'"))
    explanation = explained(drifting, cell({"x": "1"}, passed(loss=1.0)))
    assert suggest_commands(explanation.causes[0].findings[0], explanation.metadata) == {
        "repeat": "dlc-matrix run x2 x1 --out reports/again"
    }


def test_the_repeat_command_includes_the_tests_that_record_a_gated_metric():
    limit = gates("max = 2")
    good = cell({"x": "1.0.0"}, passed(loss=1.0), passed("t.py::test_b"), gates=limit)
    explanation = explained(good, cell({"x": "2.0.0"}, passed(loss=1.0), failed("t.py::test_b"), gates=limit))
    commands = suggest_commands(explanation.causes[0].findings[0], explanation.metadata)
    assert commands["repeat"] == "dlc-matrix run x2.0.0 --out reports/again"
    assert commands["bisect"].endswith("-- -k test_b")


def baselines(baseline):
    table = "one-of = [{ torch = '2.8.0', cuda = '12.8' }, { torch = '2.13.0', cuda = '13.0' }]\npython = [3.11, 3.12]"
    found = cells(f"[[matrix]]\n{table}\ngates = [{{ metric = 'loss', drift = 1{baseline} }}]")
    ids = [one.id for one in found]
    return [ids.index(one.settings.gates[0].baseline) for one in assign_baselines(found, found, "matrix.toml")]


def test_the_baseline_is_the_cell_most_like_this_one():
    assert baselines("") == [0, 0, 0, 0]
    assert baselines(", baseline = { torch = '2.8.0' }") == [0, 1, 0, 1]
    assert baselines(", baseline = { python = 'py312' }") == [1, 1, 3, 3]
    assert baselines(", baseline = '*2.13*'") == [2, 3, 2, 3]
    for wrong, words in (
        (", baseline = 'torch2.8'", 'no cell matches "torch2.8"'),
        (", baseline = { torch = 1 }", "no cell has"),
    ):
        with pytest.raises(MatrixError, match=words):
            baselines(wrong)


@pytest.mark.parametrize(
    ("regex", "log", "value"),
    [
        (r"loss = (\S+)", "loss = 2\n\x1b[1mloss = 1e-3\x1b[0m\n", "0.001"),
        (r"eval_loss.*=\D*(.*?)$", "  eval_loss     =   0.6932\r\n", "0.6932"),
        (r"'loss': ([^,]+)", "{'loss': '0.69', 'epoch': 1}", "0.69"),
        (r"loss=([0-9.]+)", "loss=0.5\nloss=nan\n", "nan"),
        (r"[(]\((?:a|b)\) (?P<v>\d+)", "((a) 3\n((b) -Inf", "-inf"),
        (r"loss=([0-9.]+)", "loss=0.5\nloss=tensor(nan)\n", "nan"),
        (r"loss=(\S+)", "loss=oops", "nan"),
        (r"loss=(\d+)", "loss=4 loss=5\nloss=information", "5.0"),
    ],
)
def test_a_regex_gives_the_last_value_even_if_it_is_nan(regex, log, value):
    [(name, found)] = read_metrics(log.splitlines(keepends=True), [Metric("m", regex), Metric("absent", "zzz(.)")])
    assert (name, str(found)) == ("m", value)

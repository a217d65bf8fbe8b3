"""A cell's result.json is read back exactly, and a damaged one is rejected."""

import json
import math
from dataclasses import replace

import pytest

from dlc_matrix.matrix.gates import Gate, Margin
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import Case, CaseKind, CellResult, Outcome, Reason, Status
from dlc_matrix.results.store import load_result, render_result

SURROGATE = "caf\udce9"
VALUES = (math.inf, -math.inf, 1e-05, 1e22, -0.0, 5e-324, 0.1 + 0.2)
RESULT = CellResult(
    "cell",
    {"python": "3.11"},
    Status.FAILED,
    Reason(ReasonCode.TESTS_FAILED, SURROGATE),
    cases=(Case(SURROGATE, Outcome.FAILED, text=SURROGATE, metrics=tuple(("loss", value) for value in VALUES)),),
    gates=(Gate("loss", drift=Margin(5, percent=True), baseline=(("torch", "2.1"),)), Gate("loss", baseline="123")),
    masked_matches={SURROGATE: ["test_*"]},
)


@pytest.fixture
def reload(tmp_path):
    def write_and_load(result, **changes):
        path = tmp_path / "result.json"
        path.write_text(json.dumps(json.loads(render_result(result)) | changes))
        return load_result(path)

    return write_and_load


def test_unusual_values_are_read_back_exactly(reload):
    assert reload(RESULT) == RESULT
    assert math.isnan(reload(replace(RESULT, log_metrics=(("loss", math.nan),))).log_metrics[0][1])


@pytest.mark.parametrize(
    ("outcome", "message", "kind"),
    [
        ("skipped", "not reached: cancelled", CaseKind.NOT_REACHED),
        ("error", "did not finish: its process died", CaseKind.UNFINISHED),
        ("failed", "missing: the metric loss", CaseKind.MISSING_METRIC),
        ("failed", "not reached", None),
    ],
)
def test_a_case_stored_without_a_kind_gets_it_from_its_message(reload, outcome, message, kind):
    assert reload(RESULT, cases=[{"id": "t", "outcome": outcome, "message": message}]).cases[0].kind is kind


def test_the_kind_of_a_new_case_does_not_depend_on_its_message(reload):
    cases = (
        Case("skips itself", Outcome.SKIPPED, message="not reached on this platform"),
        Case("reworded", Outcome.SKIPPED, message="never started", kind=CaseKind.NOT_REACHED),
    )
    assert [case.not_reached for case in reload(replace(RESULT, cases=cases)).cases] == [False, True]


def test_a_later_release_may_add_reason_codes_and_keys(reload):
    result = reload(RESULT, reason={"code": "from-the-future", "message": "why"}, new_key=1)
    assert (result.status, result.cases) == (Status.FAILED, RESULT.cases)
    assert json.loads(render_result(result))["reason"] == {"code": "from-the-future", "message": "why"}
    assert "from-the-future" not in list(ReasonCode)


@pytest.mark.parametrize(
    "damage",
    [{"format": 2}, {"status": "fine"}, {"status": SURROGATE}, {"cases": [{}]}, {"axes": []}, {"allowed": "x"}],
)
def test_a_damaged_result_is_rejected(reload, damage):
    assert reload(RESULT, **damage) is None


@pytest.mark.parametrize("text", ["plain", "café", SURROGATE])
@pytest.mark.parametrize("seconds", [0.1 + 0.2, math.inf])
def test_the_file_is_ascii_and_keeps_every_field_of_a_case(tmp_path, text, seconds):
    cases = (
        Case(text, Outcome.PASSED, seconds, text=text, output=text, flaky=text),
        Case("skipped", Outcome.SKIPPED, message="not reached by this test"),
        Case("died", Outcome.ERROR, kind=CaseKind.UNFINISHED),
    )
    result = CellResult("cell", {}, Status.FAILED, Reason(ReasonCode.CRASHED, "why"), cases=cases)
    (tmp_path / "result.json").write_text(render_result(result), encoding="ascii")
    assert load_result(tmp_path / "result.json") == result

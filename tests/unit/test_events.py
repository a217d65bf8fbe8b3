"""The state of a test run while its events arrive."""

from dlc_matrix.incell.protocol import CasePassed, CaseStarted, Report, encode_event
from dlc_matrix.results.events import TestRunState


def test_a_failure_is_offered_for_diagnosis_once_and_as_it_will_be_reported():
    state = TestRunState()
    events = [
        CaseStarted("good"),
        CasePassed("good", 0.1),
        CaseStarted("bad"),
        Report("bad", "call", "failed", text="in the call"),
        Report("bad", "teardown", "failed", text="in the teardown"),
    ]
    assert all(state.read(encode_event(event)) for event in events)
    good, bad = state.cases("")
    assert (good.outcome, bad.text) == ("passed", "in the call\n\nin the teardown")
    assert list(state.new_failures) == [bad]

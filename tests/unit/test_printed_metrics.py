"""Metrics come from what the tests printed, and from nothing else in the log."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlc_matrix.analysis.metrics import PrintedMetrics
from dlc_matrix.incell import output, protocol
from dlc_matrix.matrix.gates import Metric

FLAKY = "def flaky(): assert os.path.exists('once') or open('once', 'w').close()\n"


@pytest.fixture
def loss(cell, tmp_path):
    def run(tests, *arguments, **changes):
        assert cell(tests, *arguments, reads_metrics=True, **changes).verdict == ("passed", "passed")
        metrics = PrintedMetrics([Metric("loss", r"loss=([\d.]+)")])
        for event in map(protocol.parse_event, (tmp_path / "out/events.jsonl").read_bytes().splitlines()):
            if isinstance(event, protocol.Printed):
                metrics.add(event.part, event.lines, event.replaces)
        return dict(metrics.values).get("loss")

    return run


def test_the_command_line_and_the_steps_before_the_tests_do_not_count(loss):
    server = "(while true; do echo loss=0.3; sleep 0.01; done) &"
    assert loss("", before=["echo loss=0.2", server], commands=["sleep 0.1 # --stop-at loss=0.1"]) is None


def test_a_retried_command_counts_by_its_last_try(loss):
    flaky = "test -e once || { touch once; echo loss=0.1; false; }"
    assert loss("", commands=["printf loss=0.9", flaky], retries=1) == 0.9


def test_ids_tracebacks_and_warnings_do_not_count(loss):
    tests = """
import warnings
def test_prints(): print("loss=0.9", end="")
@pytest.mark.parametrize("name", ["loss=0.1"])
def test_named(name): warnings.warn("loss=0.2")
@pytest.mark.xfail(reason="loss=0.3")
def test_fails(): assert "loss=0.4" == ""
"""
    assert loss(tests, "-sv", "-rA", "--durations=0", "--durations-min=0") == 0.9


@pytest.mark.parametrize(("flag", "workers"), [("-s", "0"), ("-rP", "0"), ("-rP", "1")])
def test_a_retry_keeps_the_position_of_the_first_attempt(loss, flag, workers):
    tests = FLAKY + "print('loss=0.2')\ndef test_a(): print('loss=0.1'); flaky()\ndef test_b(): print('loss=0.9')"
    assert loss(tests, flag, retries=1, workers=workers) == 0.9


@pytest.mark.parametrize("flag", ["-s", "-q"])
def test_the_output_of_a_failed_attempt_is_discarded(loss, flag):
    tests = FLAKY + "def test_a():\n    if not os.path.exists('once'): print('loss=0.1')\n    flaky()"
    assert loss(tests, flag, retries=1) is None


def test_live_logs_count(loss):
    assert loss("import logging\ndef test_a(): logging.warning('loss=0.9')", "-o", "log_cli=true") == 0.9


def test_the_summary_of_a_plugin_counts_but_not_that_of_a_retry(loss, project):
    summary = "def pytest_terminal_summary(terminalreporter): terminalreporter.line(f'loss={len(ran)}')"
    project.write("conftest.py", f"ran = []\ndef pytest_runtest_setup(item): ran.append(item)\n{summary}")
    assert loss(FLAKY + "def test_a(): flaky()\ndef test_b(): pass", retries=1) == 2


def test_the_log_is_the_same_with_metrics(cell):
    tests = "def test_a(): print('caf\u00e9' * 500); assert 0"
    logs = [cell(tests, "-qq", reads_metrics=metrics).record.launches[0].output for metrics in (False, True)]
    assert logs[0] == logs[1]
    assert "caf\u00e9" * 500 in logs[0]


def test_record_metric_works_in_a_command(cell):
    tests = "def test_a(record_metric): record_metric('loss', 0.1); record_metric('f1', float('inf'))"
    ran = cell(tests, commands=["python -m pytest -p no:dlc_matrix --junitxml=$DLC_MATRIX_JUNIT"])
    assert ran.cases["test_a"].metrics == (("loss", 0.1), ("f1", float("inf")))


PIECES = st.sampled_from([b"a", b"\0", b"\0dlc", b"\n", output.frame(output.LOG_ONLY, b"own")])


@given(st.lists(PIECES, max_size=8), st.integers(1, 20))
def test_frames_are_found_wherever_a_read_ends(pieces, size):
    reader, data, held = output.Reader(None), b"".join(pieces) + b".", b""
    for start in range(0, len(data), size):
        held = reader._consume(held + data[start : start + size])
    reader.close()
    assert reader.tail.encode() == data.replace(output.frame(output.LOG_ONLY, b"own"), b"own")

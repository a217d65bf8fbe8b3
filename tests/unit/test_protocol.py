"""The job file and the events mean the same to the host and to the cell."""

import json
from typing import get_args, get_type_hints

import pytest

from dlc_matrix.incell import protocol
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.events import TestRunState


@pytest.mark.parametrize("event_class", get_args(protocol.Event), ids=lambda event_class: event_class.__name__)
def test_every_event_is_read_back(event_class):
    event = event_class(**{name: f"{name} caf\udce9\n" for name in get_type_hints(event_class)})
    [line] = protocol.encode_event(event).splitlines()
    parsed = protocol.parse_event(line)
    assert (type(parsed), parsed) == (event_class, event)


@pytest.mark.parametrize(
    "line",
    [b"", b"\xff", b'{"event": "CellEn', b"[]", b"1", b"{}", b'{"event": "Other"}', b'{"event": "Report"}'],
)
def test_other_lines_are_not_events(line):
    with pytest.raises(ValueError):  # noqa: PT011
        protocol.parse_event(line)
    assert not TestRunState().read(line)


def test_text_is_masked_but_test_ids_are_not():
    line = protocol.encode_event(protocol.Report("id", "call", "failed", 1, "a", "b", "c", flaky="d"))
    assert protocol.parse_event(line, str.upper) == ("id", "call", "failed", 1, "A", "B", "C", [], "D")


def test_every_problem_code_is_a_reason_code():
    codes = {name: value for name, value in vars(protocol.ProblemCode).items() if name.isupper()}
    assert codes == {name: ReasonCode[name].value for name in codes}


def test_the_job_file_is_read_back(tmp_path, monkeypatch):
    job = protocol.JobSpec("/code", "/results", "/scratch", 60, gpus=["GPU-1"], expected_versions={"torch": None})
    (tmp_path / protocol.JOB_FILE).write_bytes(protocol.encode_job(job))
    monkeypatch.setenv(protocol.JOB_VARIABLE, str(tmp_path / protocol.JOB_FILE))
    assert json.dumps(protocol.load_job()) == json.dumps(job)

"""Entries of `one-of` that have names, or that differ only in their settings."""

import pytest

from dlc_matrix.errors import MatrixError
from dlc_matrix.matrix.selection import Selection, assign_baselines
from support.matrices import cells, expanded

NAMED = """
    [[matrix]]
    name = "cpu"
    python = ["3.11", "3.12"]
    one-of = [{ name = "core", pytest-args = "-m 'not onnx'" }, { name = "onnx", project = ".[onnx]" }]
"""


def ids(text):
    return [cell.id for cell in Selection().select_cells(expanded(text))]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ('one-of = [{ pytest-args = "-k quick" }, { pytest-args = "-k long" }]', ["default-1", "default-2"]),
        ('one-of = [{ name = "a", tests = "a" }, { tests = "b" }]', ["a", "default"]),
        ('one-of = [{ name = "old", python = "3.10" }, { name = "new" }]', ["old", "new"]),
        ('one-of = [{ name = "old", python = ["3.9", "3.10"], torch = "2.1" }]', ["old-py3.9", "old-py3.10"]),
        ('one-of = [{ tests = "a" }, { tests = "a" }]', ["default"]),
        ('one-of = [{ tests = "a" }, { tests = "b" }, { tests = "a" }]', ["default-1", "default-2"]),
        ('one-of = [{ python = "3.10", tests = "a" }, { python = "3.11", tests = "b" }]', ["py3.10", "py3.11"]),
        (
            'one-of = [{ python = ["3.10", "3.11"], tests = "a" }, { python = ["3.11", "3.12"], tests = "b" }]',
            ["py3.10", "py3.11-1", "py3.11-2", "py3.12"],
        ),
        (
            'one-of = [{ packages.six = "1.16" }, { packages.six = { version = "1.16", extras = "x" } }]',
            ["six1.16-1", "six1.16-2"],
        ),
    ],
)
def test_cell_ids_include_the_entry(table, expected):
    assert ids(f"[[matrix]]\n{table}") == expected


def test_an_entry_name_selects_its_cells():
    def selected(pattern):
        return [cell.id for cell in Selection((pattern,)).select_cells(expanded(NAMED))]

    assert selected("onnx") == selected("cpu-onnx") == ["cpu-onnx-py3.11", "cpu-onnx-py3.12"]
    assert len(selected("cpu")) == 4


def test_a_condition_may_name_an_entry():
    rules = """
    exclude = [{ name = "onnx", python = "3.11" }]
    [[override]]
    when = { name = "core" }
    retries = 2
    """
    found = {cell.id: cell.settings.retries for cell in cells(NAMED + rules)}
    assert found == {"cpu-core-py3.11": 2, "cpu-core-py3.12": 2, "cpu-onnx-py3.12": 0}


def test_entries_with_one_name_and_different_settings_are_an_error():
    with pytest.raises(MatrixError, match="differ in tests; give the entries different names"):
        cells('[[matrix]]\none-of = [{ name = "a", tests = "a" }, { name = "a", tests = "b" }]')


def test_the_entry_is_shown_only_where_the_axes_do_not_explain_it():
    assert cells(NAMED)[0].shown_axes == {"python": "3.11", "one-of": "core"}
    versions = cells('[[matrix]]\none-of = [{ name = "a", python = "3.10" }, { name = "b", python = "3.11" }]')
    assert versions[0].shown_axes == {"python": "3.10"}


def test_a_baseline_is_found_in_the_same_entry():
    everything = cells(NAMED + '    gates = [{ metric = "loss", drift = 0.1, baseline = { python = "3.11" } }]')
    found = {cell.id: cell.settings.gates[0].baseline for cell in assign_baselines(everything, everything, "m")}
    assert found["cpu-onnx-py3.12"] == "cpu-onnx-py3.11"
    assert found["cpu-core-py3.12"] == "cpu-core-py3.11"


def test_each_entry_runs_its_own_tests_and_is_named_as_the_cause(project):
    project.write("test_modes.py", "def test_quick(): pass\ndef test_long(): pass\n")
    project.write("test_all.py", "def test_option(request): assert request.config.option.keyword != 'long or option'")
    project.matrix("""
        [[matrix]]
        one-of = [{ pytest-args = "-k 'quick or option'" }, { name = "long", pytest-args = "-k 'long or option'" }]
    """)
    output = project.cli("run", "--runtime", "host", exits=1).stdout
    assert {name: cell["status"] for name, cell in project.results.items()} == {
        "host-1": "passed",
        "host-long": "failed",
    }
    assert project.junit("host-1").outcomes.keys() == {"test_modes::test_quick", "test_all::test_option"}
    assert project.junit("host-long").outcomes.keys() == {"test_modes::test_long", "test_all::test_option"}
    assert "exactly when one-of is long" in output


def test_entries_that_differ_only_in_versions_are_one_cell_on_the_host(project):
    project.write("test_it.py", "def test_it(): pass")
    project.matrix('[[matrix]]\none-of = [{ name = "old", python = "3.10" }, { name = "new", python = "3.12" }]')
    project.cli("run", "--runtime", "host")
    assert list(project.results) == ["host"]


def test_entries_that_an_override_tells_apart_both_run_on_the_host(project):
    project.write("test_it.py", "def test_it(): pass")
    project.matrix("""
        [[matrix]]
        one-of = [{ name = "old", python = "3.10" }, { name = "new", python = "3.12" }]
        [[override]]
        when = { name = "new" }
        pytest-args = "-x"
    """)
    project.cli("run", "--runtime", "host")
    assert list(project.results) == ["host-old", "host-new"]

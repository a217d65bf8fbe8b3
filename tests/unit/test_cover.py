"""`cover = "pairs"`: which cells it takes, and what the reports say about the others."""

import itertools
import json
import math
import random
import shlex
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlc_matrix
from dlc_matrix.matrix.cover import find_left_out
from dlc_matrix.matrix.pairwise import cover_pairs
from dlc_matrix.results.model import LeftOutCell
from dlc_matrix.scheduling.order import get_family_key
from support.junit import Report
from support.matrices import cells
from support.memory_runtime import PYTHON, ScriptedTest
from support.results import cell, explained, failed, passed


def make_rows(levels):
    return list(itertools.product(*map(range, levels)))


def list_pairs(rows):
    return {pair for row in rows for pair in itertools.combinations_with_replacement(enumerate(row), 2)}


def make_table(levels, cover="pairs"):
    axes = "".join(f"env.{name} = {list(range(count))}\n" for name, count in zip("ABCDEF", levels, strict=False))
    return f'[[matrix]]\ncover = "{cover}"\npython = "{PYTHON}"\n{axes}'


def select(text):
    everything = cells(text)
    left_out = find_left_out(everything, None, (), get_family_key)
    return [one for one in everything if one.id not in left_out]


def plan(project, *arguments):
    return json.loads(project.cli("plan", "--json", *arguments).stdout)


def read_results(project, out="reports"):
    return json.loads((project.root / out / "results.json").read_text())


@pytest.mark.parametrize(
    ("levels", "size"), [((3,) * 4, 10), ((5, 4, 3, 3), 20), ((6, 5, 4, 3, 2), 30), ((4,) * 6, 21)]
)
def test_the_size_of_a_cover_with_both_corners(levels, size):
    """covertable and allpairspy need 9, 20, 30 and 24 rows without the corners. The benchmark runs them."""
    rows = make_rows(levels)
    chosen = [rows[index] for index in cover_pairs(rows, [0, len(rows) - 1])]
    assert (len(chosen), chosen[0], chosen[-1]) == (size, rows[0], rows[-1])
    assert list_pairs(chosen) == list_pairs(rows)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.floats(0.02, 1), st.integers(0, 1000))
def test_no_possible_pair_is_missed_under_random_exclusions(levels, share, seed):
    chance = random.Random(seed)
    banned = [{axis: chance.randrange(levels[axis]) for axis in chance.choices(range(len(levels)), k=2)} for _ in "ab"]
    rows = [
        row
        for row in make_rows(levels)
        if chance.random() < share and not any(all(row[axis] == value for axis, value in ban.items()) for ban in banned)
    ]
    required = chance.sample(range(len(rows)), min(2, len(rows)))
    chosen = cover_pairs(rows, required, [row[:2] for row in rows])
    assert chosen == sorted({*chosen, *required})
    assert list_pairs(rows[index] for index in chosen) == list_pairs(rows)


def test_a_seventh_of_180_cells_finds_every_fault_in_one_or_two_axes():
    levels, chance = (5, 4, 3, 3), random.Random(19)
    for _ in range(10):
        excluded = chance.sample(make_rows(levels), chance.randrange(20))
        tables = ", ".join("{{ env = {{ A = {}, B = {}, C = {}, D = {} }} }}".format(*row) for row in excluded)
        text = f"{make_table(levels)}exclude = [{tables}]"
        possible, chosen = (
            [tuple(map(int, one.env.values())) for one in found] for found in (cells(text), select(text))
        )
        assert len(chosen) <= 0.15 * math.prod(levels)
        for _ in range(100):
            # A fault needs one value, or any value from a threshold on, in each of one or two axes.
            example, axes = chance.choice(possible), chance.sample(range(4), chance.choice([1, 2]))
            fault = {axis: range(example[axis], chance.choice([example[axis] + 1, 9])) for axis in axes}
            assert any(all(row[axis] in values for axis, values in fault.items()) for row in chosen), fault


def test_a_cover_of_20000_cells_is_close_to_the_lower_bound():
    rows = make_rows((20, 10, 10, 10))
    assert len(cover_pairs(rows, [0, len(rows) - 1])) <= 20 * 10 + 2


def test_cells_that_share_layers_are_preferred():
    rows = make_rows((3, 3, 4, 5))
    indifferent, sharing = (cover_pairs(rows, layers=layers) for layers in ((), [row[:3] for row in rows]))
    assert len(sharing) == len(indifferent) == 20
    # The pairs of the first three axes alone need 12 layers.
    assert len({rows[index][:3] for index in sharing}) == 12 < len({rows[index][:3] for index in indifferent})


def test_the_corners_follow_the_versions_and_not_the_order_of_the_file():
    text = """
        [[matrix]]
        cover = "pairs"
        python = ["3.10", "3.9", "3.12", "3.11"]
        resolution = ["highest", "lowest-direct"]
        packages.one = ["1.10", "latest", "none", "1.9", "<1.10.1"]
        packages.two = ["2.0.0", "git+https://example.invalid/two@main", "oldest", "latest"]
    """
    chosen = [tuple(one.axes.values()) for one in select(text)]
    assert ("3.9", "lowest-direct", "1.9", "oldest") in chosen
    assert ("3.12", "highest", "latest", "git+https://example.invalid/two@main") in chosen


def test_exclusions_drops_entries_and_overrides_are_honoured():
    text = """
        [[matrix]]
        cover = "pairs"
        torch = ["2.1.2", "2.4.1", "2.8.0"]
        cuda = ["cpu", "11.8", "12.1", "12.8"]
        python = ["3.9", "3.10", "3.12"]
        one-of = [{ name = "core" }, { name = "onnx", pytest-args = "-m onnx" }]
        exclude = [{ python = "3.10", cuda = "11.8" }]
        [[override]]
        when = { torch = "2.8.0", cuda = "12.8" }
        cover = "all"
    """
    possible, chosen = cells(text), select(text)
    rows = [[tuple(one.shown_axes.values()) for one in found] for found in (possible, chosen)]
    assert list_pairs(rows[1]) == list_pairs(rows[0])
    assert len(chosen) < len(possible) / 2
    assert {one.id for one in possible if "torch2.8.0-cuda12.8" in one.id} < {one.id for one in chosen}


def test_plan_lists_what_it_left_out_and_the_flag_wins(project):
    project.matrix(make_table((3, 3, 3)) + '[[matrix]]\nname = "whole"\nenv = { X = [1, 2], Y = [1, 2], Z = [1, 2] }')
    reduced, full = plan(project), plan(project, "--cover", "all")
    assert (len(reduced["cells"]), len(reduced["left_out"]), full["left_out"]) == (9 + 8, 18, [])
    listed = {one["id"]: one["axes"] for one in reduced["cells"] + reduced["left_out"]}
    assert listed == {one["id"]: one["axes"] for one in full["cells"]}
    assert len(plan(project, "whole", "--cover", "pairs")["cells"]) == 5
    assert project.cli("plan").stdout.endswith("17 cells, 18 left out by the pairwise cover\n")
    named = [one["id"] for one in reduced["left_out"]]
    assert [one["id"] for one in plan(project, *named)["cells"]] == named
    shards = [one["id"] for number in "12" for one in plan(project, "--shard", f"{number}/2")["cells"]]
    assert sorted(shards) == sorted(one["id"] for one in reduced["cells"])

    project.matrix('[[matrix]]\ncover = "pair"')
    assert 'did you mean "pairs"' in project.cli("plan", exits=2).stderr


def test_the_baselines_of_drift_gates_stay(project):
    project.matrix(make_table((3, 3, 3)) + 'gates = [{ metric = "loss", drift = 0.1, baseline = { env.A = "1" } }]')
    chosen = {tuple(one["axes"].values())[1:] for one in plan(project)["cells"]}
    assert {("1", *rest) for _, *rest in chosen} <= chosen


def test_every_report_says_what_was_left_out(project, memory, tmp_path):
    project.matrix(make_table((3, 3, 3)))
    summary = tmp_path / "summary"
    printed = project.cli("run", "--runtime", "memory", "--github", GITHUB_STEP_SUMMARY=str(summary)).stdout
    assert sorted(memory.started) == sorted(one["id"] for one in plan(project)["cells"])
    sentence = "Not the full grid: the pairwise cover left out 18 of 27 cells"
    assert "9 cells: 9 passed; 18 more left out (exit 0)" in printed
    assert f"\n{sentence}" in printed
    assert f"::notice title=Not everything ran::{sentence}" in printed
    for path in (summary, *(project.root / "reports" / name for name in ("summary.md", "index.html", "results.json"))):
        assert sentence in path.read_text(), path
    assert sentence in Report((project.root / "reports/junit.xml").read_bytes()).message("dlc-matrix::left-out[cover]")
    assert [one["id"] for one in read_results(project)["left_out"]] == [one["id"] for one in plan(project)["left_out"]]

    results = dlc_matrix.load_results(project.root / "reports")
    assert (len(results.left_out), results.omissions[0].startswith(sentence)) == (18, True)
    assert len(dlc_matrix.plan(project.root / "matrix.toml", cover="all")) == 27

    # The setting is no part of a cell's verdict, so the full grid needs only the other cells.
    memory.started.clear()
    project.cli("run", "--runtime", "memory", "--cover", "all", "--resume")
    assert (len(memory.started), read_results(project)["omissions"]) == (18, [])


def test_merging_never_makes_a_reduced_run_a_full_one(project, memory):
    def merge(*arguments, exits=0):
        project.cli("report", *arguments, "--out", "merged", exits=exits)
        return len(read_results(project, "merged")["left_out"])

    project.matrix(make_table((2, 2, 2)))
    chosen, rest = ([one["id"] for one in plan(project)[key]] for key in ("cells", "left_out"))
    for name, arguments in {
        "a": ["--shard=1/2"],
        "b": ["--shard=2/2"],
        "named": chosen,
        "c": rest[:1],
        "d": rest,
    }.items():
        project.cli("run", "--runtime", "memory", "--out", f"runs/{name}", *arguments)
    assert merge("runs/a", "runs/b") == 3
    shutil.copytree(project.root / "merged", project.root / "runs/earlier")
    assert merge("runs/earlier") == 3
    assert merge("runs/a", exits=3) == 3
    assert merge("runs/a", "runs/b", "runs/c") == 2
    assert merge("runs/a", "runs/b", "runs/d") == 0

    # Jobs that are given ids know nothing of the cover, but their plan does.
    for option in ("--json", "--github"):
        project.write("runs/plan.json", project.cli("plan", option).stdout)
        assert merge("runs/named", "--plan", "runs/plan.json") == 3
    project.write("runs/plan.json", project.cli("plan", "--json", "--cover", "all").stdout)
    assert merge("runs/a", "runs/b", "--plan", "runs/plan.json", exits=3) == 0
    assert [one["reason"]["code"] for one in read_results(project, "merged")["cells"]].count("missing") == 3

    # A CI job may keep nothing but the JUnit files.
    for path in list((project.root / "runs/earlier").rglob("*.json")):
        path.unlink()
    assert merge("runs/earlier") == 3
    assert len(read_results(project, "merged")["cells"]) == 5


def test_the_settle_command_names_the_axes_that_the_cover_could_not(project, memory):
    def run_tests(job):
        broken = (job.cell.env["A"], job.cell.env["C"]) == ("1", "2")
        return [ScriptedTest("test_it", "failed" if broken else "passed", "no")]

    memory.tests = run_tests
    project.matrix(make_table((3, 3, 3)))
    printed = project.cli("run", "--runtime", "memory", exits=1).stdout
    [failure] = read_results(project)["failures"]
    assert len(failure["rules"]) == 3
    assert "The reduced grid cannot tell which axis causes this" in printed
    assert f"settle: {failure['commands']['settle']}\n" in printed
    assert failure["commands"]["settle"] in (project.root / "reports/summary.md").read_text()

    memory.started.clear()
    project.cli(*shlex.split(failure["commands"]["settle"])[1:], exits=1)
    [settled] = read_results(project, "reports/again")["failures"]
    assert len(memory.started) == 4
    assert settled["sentence"] == "test_it fails exactly when A is 1 and C is 2"
    assert (len(settled["rules"]), "settle" in settled["commands"]) == (1, False)


def test_every_fault_in_two_axes_is_named_at_once_or_after_settling():
    names, rows = ("env.A", "env.B", "env.C", "env.D"), make_rows((5, 4, 3, 3))
    chosen = {rows[index] for index in cover_pairs(rows, [0, len(rows) - 1])}
    axes = {row: dict(zip(names, map(str, row), strict=True)) for row in rows}
    by_id = {cell(axes[row]).id: row for row in rows}
    left_out = tuple(LeftOutCell(cell_id, axes[row]) for cell_id, row in by_id.items() if row not in chosen)

    def explain(tested, fault, **metadata):
        outcomes = [
            failed() if all(row[axis] == value for axis, value in fault) else passed(failed().id) for row in tested
        ]
        run = explained(*(cell(axes[row], case) for row, case in zip(tested, outcomes, strict=True)), **metadata)
        return run.causes[0].findings[0]

    settled = 0
    for fault in sorted(list_pairs(rows)):
        finding = explain(sorted(chosen), fault, left_out=left_out)
        if finding.settling_cells:
            settled += 1
            assert len(finding.settling_cells) <= 1 + len(names)
            finding = explain([by_id[cell_id] for cell_id in finding.settling_cells], fault)
        assert not finding.attribution.alternatives
        assert {term.name for term in finding.attribution.rule} == {names[axis] for axis, _ in fault}
    assert settled


def test_a_pair_that_another_failure_hides_is_not_taken_as_tested():
    def make_axes(*row):
        return dict(zip(("env.A", "env.B"), map(str, row), strict=True))

    results = [cell(make_axes(0, other), passed(failed().id)) for other in (0, 1)]
    results += [cell(make_axes(1, 0), failed()), cell(make_axes(1, 1), failed("conftest.py", "ImportError: no"))]
    run = explained(*results, left_out=(LeftOutCell("untested", make_axes(1, 2)),))
    [finding] = [found for cause in run.causes for found in cause.findings if found.tests == (failed().id,)]
    assert (len(finding.attribution.rule), len(finding.settling_cells)) == (1, 3)


def test_axes_that_always_change_together_get_no_settle_command():
    def make_axes(pair, other):
        return {"env.A": str(pair), "env.B": str(pair), "env.C": str(other)}

    results = [
        cell(make_axes(pair, other), failed() if pair else passed(failed().id)) for pair, other in make_rows((2, 2))
    ]
    [cause] = explained(*results, left_out=(LeftOutCell("spare", make_axes(1, 2)),)).causes
    assert (len(cause.findings[0].attribution.alternatives), cause.findings[0].settling_cells) == (1, ())


@pytest.mark.integration
def test_the_host_runtime_reduces_its_own_cells_and_can_name_them(project):
    project.matrix('[[matrix]]\ncover = "pairs"\nenv = { A = [0, 1], B = [0, 1], C = [0, 1] }')
    project.write("test_it.py", "import os\ndef test_it(): assert (os.environ['A'], os.environ['B']) != ('0', '1')")
    project.cli("run", "--runtime", "host", exits=1)
    results = read_results(project)
    assert [one["id"] for one in results["cells"]] == [f"host-{one['id']}" for one in plan(project)["cells"]]
    project.cli(*shlex.split(results["failures"][0]["commands"]["settle"])[1:], exits=1)
    [settled] = read_results(project, "reports/again")["failures"]
    assert (settled["sentence"], len(settled["rules"])) == ("test_it fails exactly when A is 0 and B is 1", 1)

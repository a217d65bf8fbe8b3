"""Generated suites get the same outcomes and the same colour from the harness as from plain pytest."""

import re
import shutil
from pathlib import Path

import pytest

from oracle.comparison import compare
from oracle.environments import ForkServer
from oracle.runs import run_command_line, run_entry_script, run_plain
from oracle.suites import generate
from support.project import CHECKOUT


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        first, count = metafunc.config.getoption("first_seed"), metafunc.config.getoption("suites")
        metafunc.parametrize("seed", range(first, first + count))


@pytest.fixture(scope="module")
def servers(pythons):
    started = {version: ForkServer(python) for version, python in pythons.items()}
    yield started
    for server in started.values():
        server.close()


def test_the_harness_agrees_with_plain_pytest(seed, pythons, servers, tmp_path, record_property):
    suite = generate(seed)
    python, fork = pythons[suite.version], servers[suite.version].run
    # The command line adds new interpreters, the snapshot and the reports, at several times the cost.
    if seed % 25 == 0:
        plain = run_plain(suite, python, tmp_path / "plain")
        cell = run_command_line(suite, python, tmp_path / "harness")
    else:
        plain = run_plain(suite, python, tmp_path / "plain", fork)
        cell = run_entry_script(suite, python, tmp_path / "harness", fork)
    problems, differences = compare(suite, plain, cell)
    record_property("green", cell.green)
    record_property("differences", " ".join(sorted(differences)))
    print(f"{tmp_path}\n--- plain pytest ---\n{plain.log}\n--- the cell ---\n{cell.log}")  # noqa: T201
    assert not problems, f"{suite.version}, retries = {suite.retries}, workers = {suite.workers}, {suite.arguments}"
    shutil.rmtree(tmp_path)


def test_the_manual_lists_exactly_the_differences_that_are_allowed():
    allowed = set(re.findall(r'(?:return|else) "([a-z-]+)"', Path(__file__).with_name("comparison.py").read_text()))
    assert allowed == set(re.findall(r"^\| `([a-z-]+)` \|", (CHECKOUT / "docs/reference/pytest.md").read_text(), re.M))

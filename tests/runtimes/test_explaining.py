"""Gates, comparisons, shards and bisections, through the real command line."""

import json
import shlex

import pytest

on_the_host = pytest.mark.parametrize("runtime", ["host"])
in_a_venv = pytest.mark.parametrize("runtime", ["venv"])

TESTS = """
import os

def test_loss(record_metric):
    record_metric("loss", float(os.environ["N"]))
    print("speed = " + os.environ["N"] + "0 items/s")

def test_import():
    if os.environ["N"] == "2":
        import not_there
"""
TABLES = """
pytest-args = "-s"
metrics = [{ name = "speed", regex = 'speed = (\\d+) items' }]
gates = [{ metric = "speed", min = 15 }, { metric = "loss", drift = 1.5, baseline = { env = { N = 1 } } }]
[[matrix]]
env = { N = [1, 2, 3] }
"""


@on_the_host
def test_a_run_explains_its_failures_and_merged_shards_agree_with_it(repo):
    repo.write("test_it.py", TESTS)
    printed = repo.run(TABLES, exits=1).stdout
    assert "test_import fails exactly when N is 2" in printed
    assert "gate[speed >= 15] fails exactly when N is 1" in printed
    whole = repo.verdicts
    assert [code for _, code in whole.values()] == ["gates-failed", "tests-failed", "gates-failed"]
    assert {"test": None, "name": "speed", "value": 30} in repo.results["host-N-3"]["metrics"]
    assert repo.junit("host-N-1").outcomes["dlc-matrix::gate[speed >= 15]"] == "failure"
    diagnosis = repo.results["host-N-2"]["diagnosis"]
    assert "not_there" in diagnosis["cause"]
    explained = json.loads(repo.cli("explain", "reports/cells/host-N-2/log.txt", "--json").stdout)
    assert explained["kind"] == diagnosis["kind"]

    for number in (1, 2):
        repo.start(
            "run", "--runtime", "host", "--shard", f"{number}/2", "--out", f"reports/shards/{number}"
        ).communicate()
    assert "0 of 3 cells changed" in repo.cli("report", "reports/shards", "--baseline", "reports", exits=1).stdout
    assert repo.verdicts == whole

    repo.write("test_it.py", TESTS.replace("import not_there", "pass"))
    assert "fixed: test_import" in repo.run(TABLES, exits=1).stdout
    assert "different code" in repo.cli("report", "reports", "reports/shards/1", exits=2).stderr


def test_explain_uses_user_rules_and_does_not_guess(project):
    project.write("log.txt", "é the flux capacitor is empty")
    assert json.loads(project.cli("explain", "log.txt", "--json").stdout)["kind"] is None
    rule = "kind = 'flux'\nblame = 'host'\ncause = 'It is empty.'\nfix = 'Fill it.'\nmatch = 'flux capacitor is empty'"
    project.write("matrix.rules.toml", f"format = 1\n[[rule]]\n{rule}")
    (project.root / "log.txt").write_text("é the flux capacitor is empty", encoding="utf-16")
    project.in_process = False
    assert "flux, probably due to this host" in project.cli("explain", "log.txt", LC_ALL="C", PYTHONUTF8="0").stdout


def packages(index, *names):
    return ", ".join(f'{name} = {{ index = "{index.url}" }}' for name in names)


@in_a_venv
@pytest.mark.slow
def test_the_printed_commands_repeat_a_failure_and_find_its_first_release(repo, index):
    index.add("lib", *(f"1.{n}.0" for n in range(10) if n != 5))
    index.add("lib", "1.5.0", requires=["no-such-package-anywhere-at-all"])
    next(file for file in index.pages["/simple/lib/"] if "1.4.0" in file["filename"])["yanked"] = True
    index.add("other", "1.0.0")
    repo.write("test_it.py", "import lib\ndef test_it(): assert lib.__version__ < '1.5'\ndef test_never(): assert 0")
    versions = f'lib = {{ version = ["1.0.0", "1.9.0"], index = "{index.url}" }}'
    repo.run(f"[[matrix]]\npackages = {{ {versions}, {packages(index, 'other')} }}", exits=1)
    index.add("other", "2.0.0")
    lock = repo.lock_text
    failures = json.loads((repo.root / "reports/results.json").read_text())["failures"]
    [commands] = [failure["commands"] for failure in failures if "test_it" in failure["sentence"]]
    repeat, bisect = (shlex.split(commands[name].replace("-k test_it", "-k 'not never'"))[1:] for name in commands)
    assert "1 failed" in repo.cli(*repeat, exits=1).stdout

    found = json.loads(repo.cli(bisect[0], "--json", *bisect[1:]).stdout)
    [culprit] = found["culprits"]
    assert (culprit["last_good"], culprit["first_bad"], culprit["untested"]) == ("1.3.0", "1.6.0", ["1.5.0"])
    assert culprit["constraint"] == "lib<=1.3.0"
    assert found["steps"] <= 7
    for trial in found["trials"]:
        [cell] = json.loads((repo.root / trial["reports"] / "results.json").read_text())["cells"]
        assert cell["versions"]["other"] == "1.0.0"
    assert repo.lock_text == lock


@on_the_host
def test_a_failure_with_a_random_name_appears_once_in_every_report(repo):
    name = "''.join(random.choices(string.ascii_lowercase, k=8))"
    repo.write("test_it.py", f"import random, string\ndef test_job(): raise RuntimeError('job %s failed' % {name})")
    printed = repo.run("[[matrix]]\nenv = { N = [1, 2] }", exits=1).stdout
    for text in (printed, *((repo.root / "reports" / name).read_text() for name in ("summary.md", "results.json"))):
        assert text.count("fails in") == text.count("fails in both cells") == 1

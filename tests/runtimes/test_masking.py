"""Masking hides secrets, and changes no value, count or verdict."""

import json

import pytest

pytestmark = pytest.mark.parametrize("runtime", ["host"])
TOKEN = "hf_Zq8\u00e9LmT3vXc9RwK2yNb7Hd4JsG6uPa"


def files_with(folder, text):
    return [path.name for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


LENGTHS = """
import pytest

@pytest.mark.parametrize("n", [1024, 2048])
def test_postgres(n, record_metric):
    record_metric("top1024", n)
"""


def test_tests_and_gates_keep_their_identity(repo):
    repo.write("test_postgres.py", LENGTHS)
    tables = """
        [[matrix]]
        tests = "test_postgres.py"
        pass-env = ["*_TOKENS", "DB_PASSWORD"]
        gates = [
            { metric = "top1024", test = "test_postgres[1024]", max = 1024 },
            { metric = "top1024", test = "test_postgres[20*]", max = 2000 },
        ]
    """
    repo.run(tables, exits=1, MIN_TOKENS="1024", MAX_TOKENS="2048", DB_PASSWORD="postgres")
    result = repo.results["host"]
    assert {metric["test"]: metric["value"] for metric in result["metrics"]} == {
        "test_postgres.py::test_postgres[****MIN_TOKENS]": 1024,
        "test_postgres.py::test_postgres[****MAX_TOKENS]": 2048,
    }
    assert (result["tests"]["passed"], result["reason"]["message"]) == (2, "1 gate failed")
    repo.cli("report", "reports", "--out", "merged", exits=1)
    [merged] = json.loads((repo.root / "merged/results.json").read_text())["cells"]
    assert merged["reason"] == result["reason"]
    assert "over the maximum of 2000" in (repo.root / "merged/junit.xml").read_text()


LEAKS = """
import json, os, urllib.parse, pytest
TOKEN = os.environ["HF_TOKEN"]

def test_metric(record_metric):
    record_metric("loss/" + TOKEN, 1)

def test_skip():
    pytest.skip(TOKEN)

def test_encodings():
    print(json.dumps(TOKEN), urllib.parse.quote(TOKEN))
    assert TOKEN == "another"

def test_output_that_is_cut_inside_the_secret():
    print("x" * (16000 - len("--- Captured stdout call ---\\\\n") - len(TOKEN) + 3) + TOKEN + "x" * 40000)
    assert 0

@pytest.mark.parametrize("token", [TOKEN])
def test_crash(token):
    os.abort()
"""


@pytest.mark.parametrize("setting", ['pass-env = "HF_TOKEN"', ""])
def test_a_secret_reaches_no_report_and_no_terminal(repo, setting):
    repo.write("test_it.py", LEAKS)
    finished = repo.run(f"[[matrix]]\n{setting}", "--", "-v", "-o", f"cache_dir={TOKEN}", exits=1, HF_TOKEN=TOKEN)
    assert repo.results["host"]["tests"] == {"passed": 1, "failed": 2, "errors": 1, "skipped": 1}
    middle = TOKEN[8:20]
    assert middle not in finished.stdout + finished.stderr
    assert files_with(repo.root / "reports", middle) == []


def test_a_metric_keeps_the_digits_that_the_log_hides(repo):
    tables = """
        [[matrix]]
        pass-env = "MAX_TOKENS"
        command = "echo latency=9$MAX_TOKENS # latency=1"
        metrics = [{ name = "latency", regex = 'latency=(\\d+)' }]
        gates = [{ metric = "latency", max = 100 }]
    """
    repo.run(tables, exits=1, MAX_TOKENS="1024")
    assert repo.results["host"]["metrics"] == [{"test": None, "name": "latency", "value": 91024}]
    assert "\nlatency=9****\n" in repo.log("host")

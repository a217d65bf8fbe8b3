"""What dlc-matrix adds to a test suite: a warm run, very many tests, very many failures, and a large report."""

import itertools
import shutil
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.engine import Bench
from benchmarks.measures import Folder, Row, Words, call, medians, timed, under, within

_STEPS = """
    import time, pytest, torch

    @pytest.mark.parametrize("n", range(40))
    def test_step(n):
        model, ends = torch.nn.Linear(64, 64), time.monotonic() + 0.45
        while time.monotonic() < ends:
            model(torch.ones(8, 64)).sum().backward()
        assert model.weight.grad.any()
"""
_PASSING = """
    import pytest

    @pytest.mark.parametrize("n", range({count}))
    def test_it(n):
        pass
"""
# No two tracebacks are the same, so no diagnosis can be reused.
_FAILING = """
    import pytest

    def check(n):
        raise ValueError(f"expected {{n}} items")

    @pytest.mark.parametrize("n", range({count} // 2))
    def test_assertion(n):
        assert n < 0

    @pytest.mark.parametrize("n", range({count} // 2))
    def test_exception(n):
        check(n)
"""
_FILES = 100
_CELLS = [f"torch2.{torch}-transformers4.{minor}" for torch, minor in itertools.product(range(5), range(40, 50))]
_PARSE = """
import sys
from xml.etree import ElementTree
for path in sys.argv[1:]:
    ElementTree.parse(path)
"""
_PYTEST = ["-B", "-m", "pytest", "-p", "no:cacheprovider"]


def rerun(bench: Bench) -> Iterator[Row]:
    folder = bench.project("warm", 'as-of = 2023-07-01\ntorch = "1.12.1"\ntransformers = "4.30.2"')
    folder.write("test_steps.py", _STEPS)
    image = folder.harness("build").split()[-1]
    bare = ["docker", "run", "--rm", "--init", "--shm-size=8g", f"--volume={folder.path}:/code", "--workdir=/code"]
    bare += [image, "python", *_PYTEST, "--junitxml=/tmp/junit.xml"]
    ours, theirs = medians(lambda: folder.harness("run"), lambda: call(bare), rounds=3)
    assert folder.cells()[0]["tests"]["passed"] == 40
    yield within("Warm run of a 20-second torch suite", ours, "`docker run`", theirs, 1.05)


def passes(bench: Bench, count: int = 100_000) -> Iterator[Row]:
    folder = _write_suite(bench.scratch / "passes", _PASSING, count)
    ours, theirs, megabytes = _compare_with_pytest(folder, exits=0)
    assert folder.cells()[0]["tests"]["passed"] == count
    yield within(f"{count:,} trivial tests", ours, "pytest", theirs, 1.15)
    yield under(f"Peak memory for {count:,} tests", megabytes, 250, "MB")


def failures(bench: Bench, count: int = 10_000) -> Iterator[Row]:
    folder = _write_suite(bench.scratch / "failures", _FAILING, count)
    ours, theirs, _ = _compare_with_pytest(folder, exits=1)
    assert folder.cells()[0]["tests"]["failed"] == count
    yield within(f"A run with {count:,} failures", ours, "pytest", theirs, 1.3)
    yield under("Opening its page", _open_page(folder.path / "reports/index.html", f"{count:,} tests"), 2, "s")


def report(bench: Bench, count: int = 5000) -> Iterator[Row]:
    folder = Folder(bench.scratch / "report")
    for name, size in (("small", count // 10), ("large", count)):
        for cell in _CELLS:
            folder.write(f"{name}/{cell}/junit.xml", _render_junit(size, cell))

    def merge(name: str) -> None:
        shutil.rmtree(folder.path / "reports", ignore_errors=True)
        folder.harness("report", name, exits=1)

    def parse(name: str) -> None:
        call([sys.executable, "-c", _PARSE, *(folder.path / name).glob("*/junit.xml")])

    small, large, theirs = medians(partial(merge, "small"), partial(merge, "large"), partial(parse, "large"), rounds=5)
    title = f"`report` on {len(_CELLS)} cells of {count:,} tests"
    yield within(f"{title}, from pytest's XML", large, "ElementTree", theirs, 6)
    yield within(f"{title}, from pytest's XML", large, f"for {count // 10:,}", small, 12)
    (folder.path / "reports").rename(folder.path / "own")
    ours, theirs = medians(partial(merge, "own"), partial(parse, "own/cells"), rounds=5)
    assert sum(sum(cell["tests"].values()) for cell in folder.cells()) == count * len(_CELLS)
    yield within(f"{title}, from dlc-matrix's reports", ours, "ElementTree", theirs, 6)


def _write_suite(path: Path, source: str, count: int) -> Folder:
    folder = Folder(path)
    folder.write("matrix.toml", "[[matrix]]")
    for number in range(_FILES):
        folder.write(f"tests/test_part_{number}.py", source.format(count=count // _FILES))
    return folder


def _compare_with_pytest(folder: Folder, *, exits: int) -> tuple[float, float, float]:
    """Return both times and the harness's peak memory. Its second run also reads and compares with its first."""
    peaks = []
    pytest: Words = [sys.executable, *_PYTEST, "-p", "no:dlc_matrix", "--junitxml", folder.path.with_suffix(".xml")]
    ours, theirs = medians(
        lambda: peaks.append(folder.measure("run", "--runtime", "host", exits=exits).megabytes),
        lambda: call(pytest, folder.path, exits=exits),
        rounds=2,
    )
    return ours, theirs, max(peaks)


def _open_page(file: Path, count: str) -> float:
    """Return the time until a new tab of a running browser has drawn the table of tests."""
    from playwright.sync_api import sync_playwright

    def show() -> None:
        page.goto(file.as_uri())
        page.locator("#tests [role=status]", has_text=count).wait_for()
        page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")

    times = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("google-chrome"))
        for _ in range(3):
            page = browser.new_page()
            times.append(timed(show))
            page.close()
    return statistics.median(times)


def _render_junit(count: int, cell: str) -> str:
    """A report as pytest writes it. 2% of the tests are skipped, and 1% fail from transformers 4.45 on."""
    cases, failed = [], 0
    for n in range(count):
        result = ""
        if n % 50 == 1:
            result = '<skipped type="pytest.skip" message="too slow">tests/test_it.py:5: too slow</skipped>'
        elif n % 100 == 2 and int(cell[-2:]) >= 45:
            failed += 1
            error = f"ValueError: expected {n} items"
            text = f"def test_it(n):\n&gt;       check(n)\nE       {error}\n\ntests/test_it.py:7: ValueError"
            result = f'<failure message="{error}">{text}</failure>'
        start = f'<testcase classname="tests.test_part_{n // 50}" name="test_it[{n}]" time="{n % 997 / 1000:.3f}"'
        cases.append(f"{start}>{result}</testcase>" if result else f"{start} />")
    totals = f'errors="0" failures="{failed}" skipped="{count // 50}" tests="{count}" time="1.0"'
    suite = f'<testsuite name="pytest" {totals}>{"".join(cases)}</testsuite>'
    return f'<?xml version="1.0" encoding="utf-8"?><testsuites name="pytest tests">{suite}</testsuites>'

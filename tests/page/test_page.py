"""index.html in a real browser."""

import itertools
import math
import shutil
from dataclasses import replace

import pytest

from dlc_matrix.analysis.trends import find_trends
from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.matrix.gates import Gate
from dlc_matrix.reports.html import render_page
from dlc_matrix.results.history import format_time, make_record
from dlc_matrix.results.model import LeftOutCell, RunMetadata, Status
from support.results import cell, explained, failed, passed, skipped

MARKUP = "</script><img src=x onerror=\"document.title='owned'\"><!--<script>${hash}"
GONE = "ModuleNotFoundError: No module named 'scipy'"
CONTRAST = """(element) => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((v) => v / 255)
    .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4))
    .reduce((sum, v, n) => sum + v * [0.2126, 0.7152, 0.0722][n], 0.05);
  let behind = element;
  while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
  const pair = [light(getComputedStyle(element).color), light(getComputedStyle(behind).backgroundColor)];
  return Math.max(...pair) / Math.min(...pair);
}"""


@pytest.fixture(scope="module")
def browser(unavailable):
    from playwright.sync_api import sync_playwright  # only the integration group has it

    program = shutil.which("chromium") or shutil.which("google-chrome") or unavailable("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Open a run's page offline. A script error or a request for anything else fails the test."""
    complaints, context = [], browser.new_context(offline=True)
    file = tmp_path / "index.html"

    def opened(explanation):
        file.write_text(render_page(explanation), encoding="utf-8", errors="backslashreplace")
        page = context.new_page()
        page.on("pageerror", complaints.append)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: request.url == file.as_uri() or complaints.append(request.url))
        page.goto(file.as_uri())
        return page

    yield opened
    context.close()
    assert complaints == []


def four_cells():
    results = []
    for torch, transformers in itertools.product(["2.8.0", "2.13.0"], ["4.57.6", "5.0.0"]):
        resume = failed("t.py::test_resume", GONE, f"E   {GONE}") if transformers > "5" else passed("t.py::test_resume")
        cases = [passed(loss=math.nan if len(results) == 3 else 0.5 + len(results) / 10), resume, skipped("t.py::gpu")]
        results.append(cell({"torch": torch, "transformers": transformers}, *cases))
    results[0] = replace(results[0], status=Status.PARTIAL, deviations=(Deviation("gpus", "1", "0"),))
    results[2] = replace(results[2], gates=(Gate("loss", max=0.9),))
    return explained(*results, earlier=[replace(results[1], cases=(passed("t.py::test_resume"),))])


def test_the_verdict_comes_first_and_each_part_works(show):
    page = show(four_cells())
    assert page.locator("h1").inner_text() == "✗4 cells: 1 passed, 1 partial, 2 failed (exit 1)"
    assert page.locator(".lead").inner_text() == "test_resume fails exactly when transformers is 5.0.0."
    assert page.locator(".grid tbody th").all_inner_texts() == ["torch 2.8.0", "torch 2.13.0"]
    assert page.locator(".tile b").all_inner_texts() == ["◐ partial", "✗ failed", "✓ passed", "✗ failed"]

    cause = page.locator(".cause")
    assert "scipy" in cause.inner_text()
    assert cause.locator(".command pre").first.inner_text().endswith("-- -k test_resume")
    cause.locator(".log summary").click()
    assert cause.locator(".log pre").inner_text() == f"E   {GONE}"
    assert "test_resume" in page.locator("#changes").inner_text()

    marks = page.locator(".tests tbody td")
    assert marks.all_inner_texts() == ["✓", "✗", "✓", "✗"]
    page.get_by_label("Which tests").select_option("never")
    assert page.locator(".tests tbody th").all_inner_texts() == ["t.py::gpu\nnot here"]
    page.get_by_label("Which tests").select_option("all")
    page.get_by_label("Search tests").fill("SCIPY")
    page.get_by_label("Which cells").select_option("1")
    assert marks.all_inner_texts() == ["✗"]

    assert page.locator("figure path").count() == 3
    assert [text[:8] for text in page.locator("figure .alarm").all_text_contents()] == ["gate 0.9", "nantorch"]
    page.locator(".tile").first.click()
    page.locator("#cell-0").get_by_text("gpus: wanted 1, got 0").wait_for()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_is_readable_in_light_and_dark_mode_and_on_a_phone(show, scheme):
    page = show(four_cells())
    page.emulate_media(color_scheme=scheme)
    texts = page.locator("h1, .tile b, .tile small, dt, nav a, .tests td, pre, .dim")
    assert min(texts.evaluate_all(f"(all) => all.map({CONTRAST})")) >= 4.5
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(background[4:].split(",")[0]) < 128) == (scheme == "dark")
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_markup_stays_text_wherever_it_comes_from(show):
    def one(name, case):
        return cell({"env.X": name + MARKUP}, case, passed(MARKUP + "2", **{MARKUP: 1.0}), id=name, table=MARKUP)

    page = show(explained(one("a", failed(MARKUP, MARKUP, MARKUP + "\ud800\0")), one("b", passed(MARKUP))))
    page.evaluate("document.querySelectorAll('details').forEach((one) => (one.open = true))")
    assert page.locator(".log pre").inner_text().startswith(MARKUP)
    assert page.locator(".tests tbody th").first.inner_text().startswith(MARKUP)
    assert page.locator("figcaption b").inner_text() == MARKUP
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert page.title().startswith("2 cells")


def test_a_hundred_cells_by_five_thousand_tests_make_a_small_page(show):
    tests = [passed(f"tests/test_{n // 50}.py::test_{n}") for n in range(5000)]
    broken = [*(failed(case.id, "KeyError: 'a'") for case in tests[:500]), *tests[500:]]
    axes = [{"torch": f"2.{n // 5}.0", "transformers": f"4.{n % 5}.0"} for n in range(100)]
    explanation = explained(*(cell(one, *(broken if one["torch"] == "2.7.0" else tests)) for one in axes))
    page = show(explanation)
    assert len(render_page(explanation)) < 2**20
    assert page.evaluate("document.querySelectorAll('*').length") < 10_000
    assert page.get_by_role("status").inner_text() == "500 tests"
    page.get_by_label("Which tests").select_option("all")
    page.get_by_label("Search tests").fill("test_4999")
    assert page.locator(".tests tbody td").count() == 100
    page.get_by_label("Search tests").fill("test_499")
    assert page.locator(".tests tbody td").all_inner_texts()[:6] == [*"✗✗✗✗✗✓"]


def reduced_run_with_history():
    def make_cells(day):
        time, unsteady = format_time(day * 86_400), failed(MARKUP) if day == 2 else passed(MARKUP)
        return [
            cell({"torch": "2.8.0"}, passed(loss=1 / day), unsteady, run_started=time),
            cell({"torch": "2.9.0"}, passed(loss=math.nan if day == 3 else 2 / day), run_started=time),
        ]

    records = [make_record((one, RunMetadata(code="same")) for one in make_cells(day)) for day in range(1, 5)]
    run = explained(*make_cells(4), left_out=(LeftOutCell("torch2.7.0"),))
    return replace(run, trends=find_trends(records, {one.id for one in run.results}))


def test_a_reduced_run_says_so_and_the_history_shows_flaky_rates_and_metrics(show):
    page = show(reduced_run_with_history())
    assert page.locator("h1").inner_text() == "◐2 cells: 2 passed; 1 more left out (exit 0)"
    assert page.locator("header .omission").inner_text().startswith("Not the full grid")
    page.locator("#left-out summary").click()
    assert page.locator("#left-out li").inner_text() == "torch2.7.0"
    assert page.locator(".flaky tbody tr > *").all_inner_texts() == [MARKUP, "torch2.8.0", "25%", "1 of 4"]
    points = page.locator("#history figure path title")
    assert points.all_text_contents()[:2] == [f"{1 / n:g} in torch2.8.0 at 1970-01-0{n + 1} 00:00" for n in (1, 2)]
    assert points.count() == 7
    assert page.locator("#history figure .alarm").text_content().startswith("nan")
    page.get_by_label("Cells to plot").select_option(label="torch2.9.0")
    assert points.count() == 3


def test_a_run_that_has_only_begun_has_a_page_too(show):
    page = show(explained(cell({}, status=Status.NOT_RUN)))
    assert page.locator("h1").inner_text() == "○1 cell: 1 not-run (exit 3)"

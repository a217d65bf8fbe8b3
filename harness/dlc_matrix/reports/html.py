"""Renders index.html, a single file whose script draws the report from embedded data."""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import Any

from dlc_matrix.analysis.causes import Cause
from dlc_matrix.analysis.gates import applies_to
from dlc_matrix.analysis.grids import build_grids
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.analysis.traits import collect_traits, parse_ordered_value
from dlc_matrix.reports.history_page import encode_trends
from dlc_matrix.reports.model_outputs import describe_divergence
from dlc_matrix.reports.omissions import list_omissions
from dlc_matrix.reports.results_json import encode_diagnosis, encode_number
from dlc_matrix.reports.text import (
    STATUS_SYMBOLS,
    describe_blame,
    describe_changes,
    describe_evidence,
    describe_finding,
    describe_main_finding,
    describe_origin,
    format_headline,
    format_status,
    format_test_counts,
    format_title,
    list_notes,
    shorten_test_id,
    suggest_commands,
    summarize_comparison,
)
from dlc_matrix.results.model import Case, CellResult, Diagnosis, Outcome
from dlc_matrix.results.outcome_table import tabulate_outcomes
from dlc_matrix.util.text import first_line, format_duration, make_printable

_SCRIPTS = ("elements.js", "overview.js", "tests.js", "plots.js", "history.js", "main.js")
_LETTERS = {Outcome.PASSED: "p", Outcome.FAILED: "f", Outcome.ERROR: "e", Outcome.SKIPPED: "s"}
_NO_MESSAGES: dict[str, str] = {}
# These limits keep the page fast when everything fails. Each cell's JUnit file has every traceback.
_MAX_LOGS, _MAX_LOG_LENGTH, _MAX_MESSAGES, _MAX_CHANGES = 300, 8000, 20_000, 50


def render_page(run: RunResult) -> str:
    script = "".join(map(_read_page_file, _SCRIPTS))
    # Escaping `<` prevents the data from closing its script element.
    data = json.dumps(_encode_run(run), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return Template(_read_page_file("index.html")).substitute(
        headline=html.escape(format_headline(run)),
        hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=_read_page_file("style.css"),
        data=data,
        script=script,
    )


def _read_page_file(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")


def _encode_run(run: RunResult) -> dict[str, object]:
    results, comparison = run.results, run.comparison
    cell_index = {result.id: index for index, result in enumerate(results)}
    return {
        "code": run.code,
        "lead": describe_main_finding(run),
        "coverage": {"text": str(run.coverage), "linked": run.coverage.percent is not None} if run.coverage else None,
        "omissions": list(map(vars, list_omissions(run))),
        "cells": list(map(_encode_cell, results)),
        "grids": [
            {
                **vars(grid),
                "rows": [(label, [cell and cell_index[cell.id] for cell in row]) for label, row in grid.rows],
            }
            for grid in build_grids(results)
        ],
        "causes": [_encode_cause(cause, run, cell_index, n < _MAX_LOGS) for n, cause in enumerate(run.causes)],
        "models": [(found.first.test, describe_divergence(found)) for found in run.divergences],
        "changes": comparison
        and {
            "summary": summarize_comparison(comparison),
            "cells": [(cell_index[change.cell], describe_changes(change, _MAX_CHANGES)) for change in comparison.cells],
        },
        "tests": _encode_tests(results),
        "axes": _encode_axes(results),
        "metrics": _encode_metrics(results),
        "history": encode_trends(run.trends, cell_index),
    }


def _encode_cell(result: CellResult) -> dict[str, object]:
    return {
        "id": result.id,
        "status": result.status,
        "tone": "good" if result.status == "passed" else "bad" if result.status.failing else "unsure",
        "mark": STATUS_SYMBOLS[result.status],
        "label": format_status(result),
        "tests": format_test_counts(result),
        "time": format_duration(result.seconds) if result.seconds else "",
        "deviations": [deviation.kind for deviation in result.deviations],
        "notes": list_notes(result),
        "versions": result.key_versions,
        "gpus": result.gpus,
        "image": result.image,
        "runtime": result.runtime,
    }


def _encode_diagnosis(diagnosis: Diagnosis) -> dict[str, object]:
    return {**encode_diagnosis(diagnosis), "blame": describe_blame(diagnosis), "origin": describe_origin(diagnosis)}


def _encode_cause(cause: Cause, run: RunResult, cell_index: dict[str, int], with_log: bool) -> dict[str, object]:
    first = cause.findings[0]
    parts = [first.example.text, first.example.output]
    parts += [] if first.tests else [run.log_ends.get(first.cells[0], "")]
    log = make_printable("\n\n".join(filter(None, parts)))
    half = _MAX_LOG_LENGTH // 2
    return {
        "title": make_printable(format_title(cause)),
        "diagnosis": cause.diagnosis and _encode_diagnosis(cause.diagnosis),
        "log": (log if len(log) <= _MAX_LOG_LENGTH else f"{log[:half]}\n[…]\n{log[-half:]}") if with_log else "",
        "findings": [
            {
                "sentence": describe_finding(finding),
                "evidence": describe_evidence(finding),
                "tests": finding.tests,
                "cells": [cell_index[cell] for cell in finding.cells],
                "commands": suggest_commands(finding, run.metadata),
            }
            for finding in cause.findings
        ],
    }


def _encode_tests(results: Sequence[CellResult]) -> list[tuple[str, str, dict[str, str]]]:
    """Encode each test as one letter for each cell, and one message for each outcome that it had."""
    tests, columns = tabulate_outcomes(results, _encode_outcome)
    messages: dict[str, dict[str, str]] = {}
    remaining = _MAX_MESSAGES
    for case in (case for result in results for case in (*result.notable_cases, *result.gate_cases)):
        letter = _encode_outcome(case)
        if letter != "p" and remaining and letter not in messages.setdefault(case.id, {}):
            messages[case.id][letter] = make_printable(first_line(case.message or case.flaky)[:300])
            remaining -= 1
    rows = map("".join, zip(*columns, strict=True))
    return [(test, row, messages.get(test, _NO_MESSAGES)) for test, row in zip(tests, rows, strict=True)]


def _encode_outcome(case: Case) -> str:
    return "r" if case.flaky and case.outcome is Outcome.PASSED else _LETTERS[case.outcome]


def _encode_axes(results: Sequence[CellResult]) -> list[dict[str, object]]:
    """Encode the traits that vary among the cells with metrics, using the installed versions."""
    traits, primary = collect_traits(results)
    axes: list[dict[str, object]] = []
    for name in primary:
        values = [traits[result.id][name] or "unknown" if result.metrics else None for result in results]
        distinct = sorted({value for value in values if value})
        ranked = sorted(
            (version, value) for value in distinct if (version := parse_ordered_value(name, value)) is not None
        )
        if len(distinct) > 1:
            order = list(dict.fromkeys([*(value for _, value in ranked), *distinct]))
            axes.append({"name": name, "values": values, "order": order})
    return axes


def _encode_metrics(results: Sequence[CellResult]) -> list[dict[str, Any]]:
    plots: dict[tuple[str | None, str], dict[str, Any]] = {}
    for index, result in enumerate(results):
        for (test, name), value in result.final_metrics.items():
            plot = plots.setdefault((test, name), {"name": name, "test": shorten_test_id(test or ""), "points": []})
            plot["points"].append((index, encode_number(value)))
            for gate in (gate for gate in result.gates if applies_to(gate, result, test, name)):
                limits = [gate.min, gate.max]
                if gate.value is not None and gate.tolerance:
                    limits += [gate.value + sign * gate.tolerance.around(gate.value) for sign in (-1, 1)]
                plot["limits"] = sorted({*plot.get("limits", ()), *(limit for limit in limits if limit is not None)})
    return sorted(plots.values(), key=lambda plot: "limits" not in plot)

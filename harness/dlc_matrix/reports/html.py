"""index.html: one file, whose script draws the run from the data in it."""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import Any

from dlc_matrix.analysis.causes import Cause
from dlc_matrix.analysis.explanation import Explanation
from dlc_matrix.analysis.gates import takes
from dlc_matrix.analysis.grids import grids_of
from dlc_matrix.analysis.traits import rank, traits_of
from dlc_matrix.reports import differences
from dlc_matrix.reports.findings import blame_of, commands_of, evidence_of, lead_of, sentence_of, short_name, title_of
from dlc_matrix.reports.stored import number
from dlc_matrix.reports.wording import MARKS, headline, notes_of, printable, status_of, tests_of
from dlc_matrix.results.model import Case, CellResult, Outcome
from dlc_matrix.util.text import first_line, format_duration

_SCRIPTS = ("elements.js", "overview.js", "tests.js", "plots.js", "main.js")
_LETTERS = {Outcome.PASSED: "p", Outcome.FAILED: "f", Outcome.ERROR: "e", Outcome.SKIPPED: "s"}
# So that a run in which everything fails still opens at once. Each cell's JUnit file has every traceback.
_MOST_LOGS, _LONGEST_LOG, _MOST_MESSAGES, _MOST_CHANGES = 300, 8000, 20_000, 50


def render_page(explanation: Explanation) -> str:
    script = "".join(map(_part, _SCRIPTS))
    # With no `<` in it, nothing in the data can end its element.
    data = json.dumps(_data(explanation), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return Template(_part("index.html")).substitute(
        headline=html.escape(headline(explanation.results, explanation.code)),
        hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=_part("style.css"),
        data=data,
        script=script,
    )


def _part(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")


def _data(explanation: Explanation) -> dict[str, object]:
    results, comparison = explanation.results, explanation.comparison
    at = {result.id: place for place, result in enumerate(results)}
    logs = iter(range(_MOST_LOGS))
    return {
        "code": explanation.code,
        "lead": lead_of(explanation),
        "cells": list(map(_cell, results)),
        "grids": [
            {**vars(grid), "rows": [(label, [cell and at[cell.id] for cell in row]) for label, row in grid.rows]}
            for grid in grids_of(results)
        ],
        "causes": [_cause(cause, explanation, at, next(logs, None) is not None) for cause in explanation.causes],
        "changes": comparison
        and {
            "summary": differences.summary_of(comparison),
            "cells": [(at[one.cell], differences.lines_of(one, _MOST_CHANGES)) for one in comparison.cells],
        },
        **_tests(results),
        "axes": _axes(results),
        "metrics": _metrics(results),
    }


def _cell(result: CellResult) -> dict[str, object]:
    return {
        "id": result.id,
        "status": result.status,
        "tone": "good" if result.status == "passed" else "bad" if result.status.red else "unsure",
        "mark": MARKS[result.status],
        "label": status_of(result),
        "tests": tests_of(result),
        "time": format_duration(result.seconds) if result.seconds else "",
        "deviations": [deviation.kind for deviation in result.deviations],
        "notes": notes_of(result),
        "versions": result.key_versions,
        "gpus": result.gpus,
        "image": result.image,
        "runtime": result.runtime,
    }


def _cause(cause: Cause, explanation: Explanation, at: dict[str, int], with_log: bool) -> dict[str, object]:
    example = cause.findings[0]
    parts = [example.example.text, example.example.output]
    parts += [] if example.tests else [explanation.log_ends.get(example.cells[0], "")]
    log = printable("\n\n".join(filter(None, parts)))
    half = _LONGEST_LOG // 2
    return {
        "title": printable(title_of(cause)),
        "diagnosis": cause.diagnosis and {**vars(cause.diagnosis), "blame": blame_of(cause.diagnosis)},
        "log": (log if len(log) <= _LONGEST_LOG else f"{log[:half]}\n[…]\n{log[-half:]}") if with_log else "",
        "findings": [
            {
                "sentence": sentence_of(finding),
                "evidence": evidence_of(finding),
                "tests": finding.tests,
                "cells": [at[cell] for cell in finding.cells],
                "commands": commands_of(finding, explanation.origin),
            }
            for finding in cause.findings
        ],
    }


def _tests(results: Sequence[CellResult]) -> dict[str, object]:
    """A letter for each test in each cell. What a test said is kept once for each outcome."""
    rows: dict[str, list[str]] = {}
    said: dict[str, dict[str, str]] = {}
    room = _MOST_MESSAGES
    for place, result in enumerate(results):
        for case in result.checks:
            if case.id not in rows:
                rows[case.id] = ["-"] * len(results)
            rows[case.id][place] = letter = _letter(case)
            if letter != "p" and room and letter not in said.setdefault(case.id, {}):
                said[case.id][letter] = printable(first_line(case.message or case.flaky)[:300])
                room -= 1
    return {"tests": [(test, "".join(letters), said.get(test, {})) for test, letters in rows.items()]}


def _letter(case: Case) -> str:
    return "r" if case.flaky and case.outcome is Outcome.PASSED else _LETTERS[case.outcome]


def _axes(results: Sequence[CellResult]) -> list[dict[str, object]]:
    """Those that vary among the cells with metrics, by what really ran."""
    traits, named = traits_of(results)
    axes: list[dict[str, object]] = []
    for name in named:
        values = [traits[result.id][name] or "unknown" if result.metrics else None for result in results]
        distinct = sorted({value for value in values if value})
        ranked = sorted((place, value) for value in distinct if (place := rank(name, value)) is not None)
        if len(distinct) > 1:
            order = list(dict.fromkeys([*(value for _, value in ranked), *distinct]))
            axes.append({"name": name, "values": values, "order": order})
    return axes


def _metrics(results: Sequence[CellResult]) -> list[dict[str, Any]]:
    plots: dict[tuple[str | None, str], dict[str, Any]] = {}
    for place, result in enumerate(results):
        for (test, name), value in result.final_metrics.items():
            plot = plots.setdefault((test, name), {"name": name, "test": short_name(test or ""), "points": []})
            plot["points"].append((place, number(value)))
            for gate in (gate for gate in result.gates if takes(gate, result, test, name)):
                limits = [gate.min, gate.max]
                if gate.value is not None and gate.tolerance:
                    limits += [gate.value + sign * gate.tolerance.around(gate.value) for sign in (-1, 1)]
                plot["limits"] = sorted({*plot.get("limits", ()), *(one for one in limits if one is not None)})
    return sorted(plots.values(), key=lambda plot: "limits" not in plot)

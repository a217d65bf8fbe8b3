"""The comparison of what `record_model` recorded, and how the reports show it."""

import json
import math
from dataclasses import replace

import pytest
from msgspec import structs

from dlc_matrix.reports.html import render_page
from dlc_matrix.reports.markdown import render_summary
from dlc_matrix.reports.results_json import render_results
from dlc_matrix.results.recordings import ModelRecording, ModuleCall, TensorSummary
from dlc_matrix.results.store import load_result, render_result
from support.results import cell, explained, passed


def tensor(value, shape=(4,), dtype="float32", non_finite=0):
    size = math.prod(shape)
    return TensorSummary(shape, dtype, value * size, abs(value) * size**0.5, (value,) * size, non_finite)


def record(hidden=2.0, head_input=None, out=None, weight=1.0, dtype="float32", **fields):
    """Return a model of `block.act` inside `block`, and then `head`. By default a change in `hidden` is passed on."""

    def call(module, depth, given, returned, **more):
        returned = returned if isinstance(returned, TensorSummary) else tensor(returned, dtype=dtype)
        return ModuleCall(module, "Layer", depth, (tensor(given),), (returned,), **more)

    head_input = head_input or hidden
    out = out or head_input
    calls = (
        call("block.act", 2, 1.0, hidden),
        call("block", 1, 1.0, fields.pop("block", hidden)),
        call("head", 1, head_input, out, parameters={"weight": tensor(weight)}),
        call("", 0, 1.0, out),
    )
    return ModelRecording("model", calls, **fields)


def result(version, recording):
    return cell({"torch": version}, structs.replace(passed(), recordings=(recording,)))


def compare(before, after):
    found = explained(result("1", before), result("2", after)).divergences
    return [(divergence.first.module, divergence.first.origin) for divergence in found]


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (record(), []),
        (record(hidden=2.00001), []),
        (record(hidden=2.01), [("model.block.act", "module")]),
        (record(head_input=3.0), [("model.head", "input")]),
        (record(out=3.0, weight=1.5), [("model.head", "parameters")]),
        (record(out=tensor(2.0, non_finite=1)), [("model.head", "module")]),
        (record(out=tensor(3.0, shape=(6,))), [("model.head", "module")]),
        (record(hidden=2.01, dtype="bfloat16"), []),
        (record(hidden=2.01, tolerance=0.1), []),
        # Work moved from `block` into `block.act`, or an output is now repeated for each row.
        (record(hidden=5.0, block=2.0, head_input=2.0), []),
        (record(hidden=5.0, block=2.0, head_input=2.0, out=3.0), [("model.head", "module")]),
        (record(out=tensor(2.0, shape=(3, 4))), []),
    ],
)
def test_the_first_module_that_differs_is_named_with_the_origin(changed, expected):
    assert compare(record(), changed) == expected


def test_a_module_that_only_one_release_has_is_passed_over():
    changed = record(hidden=3.0)
    renamed = replace(changed, calls=(replace(changed.calls[0], module="block.gelu"), *changed.calls[1:]))
    assert compare(record(), renamed) == [("model.block", "module")]


def test_every_report_names_the_module_and_the_verdict_is_unchanged():
    run = explained(*(result(str(n), record(hidden=value)) for n, value in enumerate([2.0, 2.0, 3.0, 4.0])))
    assert run.code == 0
    (entry,) = json.loads(render_results(run))["models"]
    assert (entry["baseline"], entry["cells"], entry["module"]) == ("torch0", ["torch2", "torch3"], "model.block.act")
    assert entry["difference"] == 0.33
    assert all("model.block.act" in text for text in (entry["sentence"], render_summary(run), render_page(run)))


def test_a_stored_recording_is_compared_with_the_next_run(tmp_path):
    earlier = result("1", record())
    (path := tmp_path / "result.json").write_text(render_result(earlier))
    assert load_result(path).cases == earlier.cases
    assert explained(earlier, earlier=[load_result(path)]).comparison.cells == ()
    (change,) = explained(result("1", record(hidden=3.0)), earlier=[load_result(path)]).comparison.cells
    assert change.models[0].module == "model.block.act"


def test_the_fixture_rejects_what_is_not_a_torch_module(record_model):
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not a dict"), record_model({}):
        pass

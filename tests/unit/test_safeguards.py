"""Secret masking, retries, size limits, stored results and `clean`."""

import io
import json
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlc_matrix.errors import BuildError, HostError
from dlc_matrix.host.disk import require_disk_space
from dlc_matrix.host.locks import temporary_prefix, this_run
from dlc_matrix.host.secrets import Masker
from dlc_matrix.incell.secret_forms import list_variable_forms
from dlc_matrix.results.masking import mask_result
from dlc_matrix.results.store import load_result, render_result
from dlc_matrix.runtimes import streams
from dlc_matrix.util.concurrency import with_retries
from dlc_matrix.util.files import cache_directory
from support import results


@given(st.lists(st.text("ab", min_size=2, max_size=4), max_size=3), st.lists(st.text("ab-", max_size=5)))
def test_a_secret_is_masked_however_the_stream_is_split(secrets, pieces):
    masker = Masker(secrets)
    streamed = b"".join(masker.stream(piece.encode()) for piece in pieces) + masker.rest()
    assert streamed.decode() == masker.text("".join(pieces))
    assert not any(secret.encode() in streamed for secret in secrets)


@pytest.mark.parametrize(
    ("problem", "pauses"),
    [
        (HostError("no-index", "503 Service Unavailable"), [1, 4, 12]),
        (HostError("no-registry", "no such host"), []),
        (BuildError("build-failed", "connection reset"), []),
    ],
)
def test_only_transient_host_errors_are_retried(problem, pauses):
    def work():
        raise problem

    slept = []
    with pytest.raises(type(problem)):
        with_retries(work, SimpleNamespace(sleep=slept.append), print)
    assert slept == pauses


def test_a_build_is_refused_without_enough_disk_space(tmp_path):
    too_many = int(shutil.disk_usage(tmp_path).free / 1e9) + 1
    with pytest.raises(HostError, match="dlc-matrix clean"):
        require_disk_space(tmp_path, ["nvidia"] * too_many)
    require_disk_space(tmp_path / "on-another-machine", ["nvidia"] * too_many)


def test_artifacts_over_the_size_limit_are_skipped_and_logged(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_ARTIFACT_BYTES", 10)
    archive, logged = io.BytesIO(), []
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, size in {"a": 6, "b": 6, "c": 4}.items():
            member = tarfile.TarInfo(f"results/artifacts/{name}")
            member.size = size
            tar.addfile(member, io.BytesIO(bytes(size)))
    streams.unpack_results([archive.getvalue()], 0, SimpleNamespace(log=logged.append), tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a", "c"]
    assert b"artifacts/b" in logged[0]


def test_a_format_1_cell_result_loads_without_loss():
    stored = Path(__file__).with_name("formats") / "1/result.json"
    first, again = json.loads(stored.read_text()), json.loads(render_result(load_result(stored)))
    assert {key: again[key] for key in first} == first


def test_clean_removes_the_directories_of_dead_runs_only(project, tmp_path):
    used, unused = cache_directory("venvs") / ("a" * 16), cache_directory("venvs") / ("b" * 16)
    live, dead = tmp_path / f"{this_run().prefix}x", tmp_path / f"{temporary_prefix()}0123-x"
    strangers = tmp_path / "dlc-matrix-89abcdef-0123-x"
    for folder in (used, unused, live, dead, strangers):
        folder.mkdir()
    this_run().uses(str(used))
    for flags, gone in ((["--dry-run"], []), (["--leftovers"], [dead]), ([], [unused, dead])):
        project.cli("clean", *flags, TMPDIR=str(tmp_path))
        assert [folder for folder in (used, unused, live, dead, strangers) if not folder.exists()] == gone


def test_test_ids_stay_distinct_after_masking(tmp_path):
    result = results.cell({}, *map(results.passed, ["t[hush-one]", "t[hush-two]", "t[****]"]))
    shown = mask_result(result, Masker(["hush-one", "hush-two"]), tmp_path)
    assert [case.id for case in shown.cases] == ["t[****] (2)", "t[****] (3)", "t[****]"]


@pytest.mark.parametrize(("name", "value"), [("TOKENIZERS_PARALLELISM", "false"), ("USE_AUTH", "1"), ("MODE", "fast")])
def test_a_boolean_variable_is_not_treated_as_a_secret(name, value):
    assert not list_variable_forms(name, value)


def test_a_manual_run_masks_its_junit_and_keeps_its_numbers(cell, project, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hush<&>hush")
    monkeypatch.setenv("MAX_TOKENS", "1024")
    tests = "def test_a(record_metric): record_metric('n', 1024); raise OSError(os.environ['HF_TOKEN'])"
    folders = {"source": str(project.root), "workspace": str(tmp_path / "copy")}
    cell(tests, manual=True, secret_variables=["HF_TOKEN", "MAX_TOKENS"], **folders)
    assert not [path for path in (tmp_path / "out").glob("*.*") if "hush" in path.read_text()]
    assert (tmp_path / "out/events.jsonl").read_text() == ""
    report = ElementTree.parse(tmp_path / "out/junit.xml")
    assert report.find(".//failure").get("message") == "OSError: ****HF_TOKEN"
    assert report.find(".//property").get("value") == "1024.0"


def test_clean_keeps_the_users_files_in_a_shared_cache_directory(project):
    mine = [project.write(f"{name}/mine/notes.txt", "") for name in ("venvs", "pythons", "cells", "logs", "checkouts")]
    ours = project.write("cells/models/weights", "")
    project.cli("clean", DLC_MATRIX_CACHE=str(project.root), TMPDIR=str(project.root))
    assert all(path.exists() for path in mine)
    assert not ours.exists()

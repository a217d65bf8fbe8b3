"""Files that release cb3c64b wrote, in formats/1, must keep opening with the same meaning.

Never regenerate those files: they stand for what users have committed and archived.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from dlc_matrix.locking.lockfile import Lock, Resolution, hash_lock_entries, read_lock, render_lock
from dlc_matrix.locking.model import Pin, ResolveRequest, Target
from dlc_matrix.scheduling.durations import load_shared_durations
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.project import Project
from support.index import closed_port
from support.released_index import add_released_packages

FORMAT_1 = Path(__file__).with_name("formats") / "1"
STORED_RESULTS = json.loads((FORMAT_1 / "run/reports/results.json").read_text())


def without_new_keys(new, old):
    """Later releases may add keys to a JSON document, but may not change or remove one."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: without_new_keys(value, old[key]) for key, value in new.items() if key in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return [without_new_keys(*pair) for pair in zip(new, old, strict=True)]
    return new


@pytest.fixture
def stored_run(project):
    shutil.copytree(FORMAT_1 / "run", project.root, dirs_exist_ok=True)
    return project


@pytest.fixture
def locked_project(project):
    shutil.copytree(FORMAT_1 / "locked-project", project.root, dirs_exist_ok=True)
    return project


@pytest.mark.parametrize("folder", [".", "layouts", "locked-project", "run"])
def test_a_lock_is_read_and_written_back_unchanged(folder):
    path = FORMAT_1 / folder / "matrix.lock"
    assert render_lock(read_lock(path)) == path.read_text()


def test_a_lock_is_fresh_without_the_network(locked_project):
    before = locked_project.lock_text
    offline = {"UV_DEFAULT_INDEX": f"http://127.0.0.1:{closed_port()}"}
    plan = json.loads(locked_project.cli("plan", "--json", **offline).stdout)
    stored_plan = json.loads((locked_project.root / "plan.json").read_text())
    assert without_new_keys(plan, stored_plan) == stored_plan
    # Exit code 3 is for the missing Docker engine. A stale lock would give 2.
    assert "stale" not in locked_project.cli("build", "--locked", exits=3, **offline).stderr
    assert locked_project.lock_text == before


@pytest.mark.usefixtures("only_this_index")
def test_old_pins_are_kept_with_a_warning_until_upgrade(locked_project, index):
    add_released_packages(index)
    audio, old, capped = "audio-torch2.6.0-py3.11.9", "old-torch2.1.0-py3.11.9", "capped-py3.11.9-lib-latest"
    warnings = locked_project.cli("lock").stderr
    assert locked_project.pins(audio).items() >= {"torchaudio": "2.11.0", "helper": "2.0.0"}.items()
    assert locked_project.pins(old)["numpy"] == "2.3.0"
    assert locked_project.pins("fork-py3.11.9")["forked"] == "1.0.0"
    for expected in ("torch 2.6.0 needs torchaudio", "torch 2.1.0 needs numpy<2", "not helper<2", "not forked @ git+"):
        assert expected in warnings
    # This cell was stored as a conflict, so it had no pins to keep.
    assert locked_project.pins(capped)["lib"] == "1.2.0"
    assert "unchanged" in locked_project.cli("lock").stderr
    locked_project.cli("build", "--locked", exits=3)

    assert "warning" not in locked_project.cli("lock", "--upgrade", "audio", "old").stderr
    assert locked_project.pins(audio).items() >= {"torchaudio": "2.6.0", "helper": "1.0.0"}.items()
    assert locked_project.pins(old)["numpy"] == "1.26.4"
    locked_project.cli("build", "--locked", exits=3)


@pytest.mark.usefixtures("only_this_index")
def test_an_old_lock_stays_valid_for_projects_that_are_now_read_differently(project, index):
    shutil.copytree(FORMAT_1 / "layouts", project.root, dirs_exist_ok=True)
    before = project.lock_text
    plan, stored_plan = project.cli("plan", "--json").stdout, json.loads((project.root / "plan.json").read_text())
    assert without_new_keys(json.loads(plan), stored_plan) == stored_plan
    project.cli("build", "--locked", exits=3)
    warnings = project.cli("lock", UV_DEFAULT_INDEX="").stderr  # that variable would replace the project's index
    assert (project.lock_text, index.requests) == (before, [])
    expected = {
        "outside": "would fail: outside/pyproject.toml: ../../helper is outside",
        "member": "would fail: member/pyproject.toml: helper comes from a workspace",
        "local": "takes helper==2.0.0 from the index",
        "private": "does not use the project's indexes",
        "explicit": 'does not take helper==2.0.0 from the index "company"',
        "overridden": "has lib==2.0.0, not lib==1.1.0",
        "constrained": "has lib==1.0.0, not lib<2,>=1.1",
        "group": "lacks helper",
        "editable": "lacks numpy",
    }
    for table, warning in expected.items():
        assert re.search(rf"^warning: {table}-.*{re.escape(warning)}", warnings, re.M), table

    add_released_packages(index)
    upgraded = project.cli("lock", "--upgrade", "constrained", "local", "overridden", "outside", exits=1)
    assert "error: outside-py3.11.9: outside/pyproject.toml" in upgraded.stderr
    assert "helper" not in project.pins("local-py3.11.9")
    assert project.pins("overridden-py3.11.9")["lib"] == "1.1.0"
    assert re.findall(r"constrained-py3.11.9-lib([\d.]+)", project.cli("plan").stdout) == ["1.1", "1.2"]
    assert project.pins("member-py3.11.9")["helper"] == "2.0.0"
    project.cli("build", "--locked", exits=3)


def test_the_hashes_that_let_shards_merge_are_unchanged(stored_run):
    project = Project(stored_run.root / "matrix.toml", Cancellation())
    assert project.hash == STORED_RESULTS["run"]["matrix"]
    assert hash_lock_entries(project.lock) == STORED_RESULTS["run"]["lock"]


def test_the_hash_of_a_request_with_every_field_is_unchanged():
    request = ResolveRequest(
        Target("x86_64", "2.35", "3.11.9", as_of="2024-01-15"),
        requires=("torch==2.1.0", 'six; python_version < "4"'),
        without=("lib",),
        index="pytorch/cu121",
        constraints=("numpy<2",),
        sources=(("torch", "pytorch/cu121"),),
        unisolated=("flash-attn",),
        lowest=("six",),
        overrides=("numpy==1.26.4",),
        project_lock="0123456789ab",
    )
    lock = Lock(resolutions={request: Resolution(("cell",), (Pin("six", "1.16.0"),))})
    assert hash_lock_entries(lock) == {"145911864dab": "b7036a52e54c"}


def test_old_reports_load_without_loss(stored_run):
    stored_run.cli("report", "reports", "--out", "merged", exits=1)
    merged = json.loads((stored_run.root / "merged/results.json").read_text())
    for key in ("format", "exit_code", "cells", "run"):
        assert without_new_keys(merged[key], STORED_RESULTS[key]) == STORED_RESULTS[key]
    assert [(found["tests"], found["cells"], found["rules"]) for found in merged["failures"]] == [
        (found["tests"], found["cells"], found["rules"]) for found in STORED_RESULTS["failures"]
    ]
    for cell in STORED_RESULTS["cells"]:
        old, new = (
            json.loads((stored_run.root / folder / "cells" / cell["id"] / "result.json").read_text())
            for folder in ("reports", "merged")
        )
        assert without_new_keys(new, old) == old


def test_old_durations_load(stored_run):
    seconds = load_shared_durations(stored_run.root / "matrix.toml", stored_run.root / "reports").cells
    assert seconds == json.loads((stored_run.root / "reports/durations.json").read_text())["cells"]
    assert seconds.keys() == {cell["id"] for cell in STORED_RESULTS["cells"]}


def test_an_old_rules_file_loads(stored_run):
    stored_run.write("job.log", "OSError: shard 7 is missing from /data")
    diagnosis = json.loads(stored_run.cli("explain", "job.log", "--json").stdout)
    assert (diagnosis["kind"], diagnosis["cause"]) == ("shard-missing", "Shard 7 is not on this host.")

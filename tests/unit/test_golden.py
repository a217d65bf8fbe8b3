"""Plans, locks, image tags and reports must match the outputs recorded in golden/expected.

Messages written for people are masked, so rewording one does not fail these tests. After an intended change to an
output, run `scripts/test tests/unit/test_golden.py --update-golden` and review the difference.
"""

import json
import os
import re
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.released_index import add_released_packages

INPUTS = Path(__file__).with_name("golden") / "inputs"
EXPECTED = Path(__file__).with_name("golden") / "expected"
FORMAT_1 = Path(__file__).with_name("formats") / "1"

MESSAGE_KEYS = {"message", "text", "output", "sentence", "cause", "fix", "evidence", "reason", "conflict"}
# These differ between any two runs or releases.
UNSTABLE_KEYS = {"seconds", "fingerprint", "dlc_matrix", "run_started"}
# With the host runtime, these describe the Python that runs the tests.
HOST_KEYS = {"versions", "imported", "image", "python", "pins"}


def mask(value, hidden_keys=frozenset()):
    """Replace messages and unstable values in a JSON document with placeholders."""
    if isinstance(value, list):
        return [mask(item, hidden_keys) for item in value]
    if not isinstance(value, dict):
        return value
    masked = {}
    for key, item in value.items():
        if key in UNSTABLE_KEYS or key in hidden_keys:
            masked[key] = "<varies>"
        elif key in MESSAGE_KEYS and item and not isinstance(item, dict):
            masked[key] = "<message>"
        else:
            masked[key] = mask(item, hidden_keys)
    return masked


def mask_junit(path, hidden_keys):
    root = ElementTree.parse(path).getroot()
    for element in root.iter():
        if element.get("time"):
            element.set("time", "varies")
        if element.get("message"):
            element.set("message", "message")
        if element.text and element.text.strip():
            element.text = "message"
        if element.tag == "property" and element.get("name").removeprefix("dlc-matrix.") in hidden_keys:
            element.set("value", "varies")
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def without_comments(text):
    return re.sub(r"^#.*\n", "", text, flags=re.M)


@pytest.fixture
def assert_golden(pytestconfig):
    def compare(name, actual):
        if not isinstance(actual, str):
            actual = json.dumps(actual, indent=1, sort_keys=True) + "\n"
        path = EXPECTED / name
        if pytestconfig.getoption("--update-golden"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(actual)
        assert actual == path.read_text(), f"the output differs from {path}"

    return compare


@pytest.fixture
def assert_golden_reports(assert_golden):
    def compare(name, directory, hidden_keys=frozenset()):
        for path in sorted(directory.rglob("result*.json")):
            assert_golden(f"{name}/{path.relative_to(directory)}", mask(json.loads(path.read_text()), hidden_keys))
        for path in sorted(directory.rglob("junit.xml")):
            assert_golden(f"{name}/{path.relative_to(directory)}", mask_junit(path, hidden_keys))
        files = sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())
        assert_golden(f"{name}/files.json", [re.sub(r"^history/run-.*", "history/<run>.json", file) for file in files])

    return compare


class RegistryHandler(BaseHTTPRequestHandler):
    """Has every image but no image metadata, and records the tags that it is asked for."""

    timeout = 20

    def handle(self):
        # The client tries TLS first, and falls back to HTTP when the connection closes.
        if self.rfile.peek(1).startswith(b"GET"):
            super().handle()

    def do_GET(self):
        tag = self.path.rpartition("/")[2]
        self.server.tags.append(tag)
        self.send_response(404 if tag.startswith("note-") else 200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def registry():
    with ThreadingHTTPServer(("127.0.0.1", 0), RegistryHandler) as server:
        server.host, server.tags = f"127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["suite/matrix", "examples/bitsandbytes", "examples/peft", "examples/torchmetrics"])
def test_plans_are_unchanged(project, assert_golden, name):
    shutil.copytree((INPUTS / name).parent, project.root, dirs_exist_ok=True)
    options = ["--all", "--file", f"{Path(name).name}.toml"]
    assert_golden(f"{name}.plan.json", mask(json.loads(project.cli("plan", "--json", *options).stdout)))
    assert_golden(f"{name}.github.json", json.loads(project.cli("plan", "--github", *options).stdout))


def test_image_tags_and_kubernetes_jobs_are_unchanged(project, assert_golden, registry):
    shutil.copytree(INPUTS / "suite", project.root, dirs_exist_ok=True)
    matrix = (project.root / "matrix.toml").read_text()
    project.matrix(matrix.replace("[defaults]", f'[defaults]\nregistry = "{registry.host}/cells"'))
    (project.root / "tests/suite").mkdir(parents=True)
    # The exit code is 3 because the registry has no metadata for the DLC images. An empty PATH hides kubectl.
    printed = project.cli("manifests", "--all", "--locked", exits=3, PATH="").stdout
    assert_golden("suite/tags.json", sorted(registry.tags))
    jobs = {
        job["metadata"]["name"]: {
            "labels": job["metadata"]["labels"],
            "containers": [
                {key: container.get(key) for key in ("name", "image", "resources")}
                for container in job["spec"]["template"]["spec"]["containers"]
            ],
        }
        for job in json.loads(printed.replace(registry.host, "registry.invalid"))["items"]
    }
    assert_golden("suite/jobs.json", jobs)


@pytest.mark.usefixtures("only_this_index")
def test_a_new_lock_is_unchanged(project, index, assert_golden):
    add_released_packages(index)
    for name in ("matrix.toml", "pyproject.toml"):
        shutil.copy(FORMAT_1 / "locked-project" / name, project.root)
    # The "fork" table is left out because it needs a git server.
    project.cli("lock", "audio", "old", "capped", "picked", "ends", "floors")
    assert_golden("locked-project/matrix.lock", without_comments(project.lock_text))
    assert_golden("locked-project/plan.json", mask(json.loads(project.cli("plan", "--json").stdout)))


def test_the_reports_of_a_run_are_unchanged(project, assert_golden_reports):
    shutil.copytree(INPUTS / "host", project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    project.cli("run", "--runtime", "host", "--jobs", "2", exits=1, PATH=path)
    assert_golden_reports("host", project.root / "reports", HOST_KEYS)


def test_merged_reports_are_unchanged(project, assert_golden_reports):
    shutil.copytree(FORMAT_1 / "run", project.root, dirs_exist_ok=True)
    project.cli("report", "reports", "--out", "merged", exits=1)
    assert_golden_reports("merged", project.root / "merged")

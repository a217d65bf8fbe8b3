"""Runs a GitHub Actions workflow locally. Each step is a process with the runner's variables and files.

It emulates the official actions that the workflow uses, and rejects any other.
"""

import fnmatch
import json
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import yaml

_TOKEN = re.compile(r"'(?:[^']|'')*'|&&|\|\||[!=]=|!|[A-Za-z_][\w.-]*\(?")
_WORDS = {"&&": " and ", "||": " or ", "!": " not ", "true": "True", "false": "False"}
_BAD_IN_NAMES = re.compile(r'[":<>|*?\\\r\n]')


def commands_in(output):
    """Return the lines that GitHub's runner would treat as workflow commands."""
    return [line for line in re.split("[\r\n]", output) if line.lstrip().startswith("::") or "##[" in line]


@dataclass
class Job:
    folder: Path
    failed: bool = False
    output: str = ""
    summary: str = ""
    outputs: dict = field(default_factory=dict)


class Workflow:
    def __init__(self, repository, folder, *, event="push", runner="self-hosted", inputs=(), payload=()):
        self._read = lambda path: yaml.safe_load(path.read_text())
        self.definition = self._read(repository / ".github/workflows/matrix.yml")
        self.artifacts = Path(tempfile.mkdtemp(dir=folder))
        self._repository, self._folder, self._runner = repository, folder, runner
        # The workflow runs of one repository share its caches.
        self._caches = repository.with_name(f"{repository.name}-caches")
        github = {"event_name": event, "event": dict(payload), "repository": "us/ours"}
        github |= {"run_id": self.artifacts.name, "run_attempt": 1}
        self._contexts = {"github": github, "inputs": dict(inputs), "needs": {}}

    def run(self):
        """Run the workflow and return a list of jobs for each job id. The list is empty if `if` skipped the job."""
        return {key: self.jobs(key) for key in self.definition["jobs"]}

    def jobs(self, key):
        job = self.definition["jobs"][key]
        needs = [job.get("needs", [])] if isinstance(job.get("needs"), str) else job.get("needs", [])
        # A job that was skipped also skips those that need it.
        failed = any(self._contexts["needs"][name]["result"] != "success" for name in needs)
        done = []
        if _holds(job.get("if"), self._contexts, failed):
            matrix = _value(job["strategy"]["matrix"], self._contexts)["include"] if "strategy" in job else [{}]
            assert 0 < len(matrix) <= 256
            done = [self._job(job, entry) for entry in matrix]
        outputs = done[0].outputs if done else {}
        result = "failure" if any(one.failed for one in done) else "success" if done else "skipped"
        self._contexts["needs"][key] = {"result": result, "outputs": outputs}
        return done

    def _job(self, definition, matrix):
        job = Job(Path(tempfile.mkdtemp(dir=self._folder)))
        (job.folder / "temp/dlc-matrix").mkdir(parents=True)
        (job.folder / "work").mkdir()
        # Only the first job installs dlc-matrix. Later jobs reuse that installation to save time.
        for installed in list(self._folder.glob("*/temp/dlc-matrix/venv"))[:1]:
            (job.folder / "temp/dlc-matrix/venv").symlink_to(installed.resolve())
        contexts = {**self._contexts, "matrix": matrix, "steps": {}}
        contexts["env"] = {name: _text(value, contexts) for name, value in self.definition["env"].items()}
        job.failed = self._steps(definition["steps"], contexts, job)
        job.outputs = {name: _text(value, contexts) for name, value in definition.get("outputs", {}).items()}
        return job

    def _steps(self, steps, contexts, job):
        failed = False
        for step in steps:
            outcome, outputs = "skipped", {}
            if _holds(step.get("if"), contexts, failed):
                ok, outputs = self._shell(step, contexts, job) if "run" in step else self._action(step, contexts, job)
                outcome, failed = "success" if ok else "failure", failed or not ok
            contexts["steps"][step.get("id")] = {"outcome": outcome, "outputs": outputs}
        return failed

    def _shell(self, step, contexts, job):
        assert "${{" not in step["run"]
        files = {name: job.folder / name for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
        for path in files.values():
            path.write_text("")
        env = {
            **os.environ,
            **contexts["env"],
            **{name: _text(value, contexts) for name, value in step.get("env", {}).items()},
            **{name: str(path) for name, path in files.items()},
            "GITHUB_ACTIONS": "true",
            "GITHUB_EVENT_NAME": contexts["github"]["event_name"],
            "GITHUB_REPOSITORY": contexts["github"]["repository"],
            "GITHUB_WORKSPACE": str(job.folder / "work"),
            "RUNNER_ENVIRONMENT": self._runner,
            "RUNNER_TEMP": str(job.folder / "temp"),
        }
        shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        done = subprocess.run(
            shell, cwd=job.folder / "work", env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        job.output += done.stdout
        job.summary += files["GITHUB_STEP_SUMMARY"].read_text()
        return not done.returncode, dict(line.split("=", 1) for line in files["GITHUB_OUTPUT"].read_text().splitlines())

    def _action(self, step, contexts, job):
        given = {name: _text(value, contexts) for name, value in step.get("with", {}).items()}
        if not step["uses"].startswith("./"):
            known = {"checkout": self._checkout, "upload-artifact": self._upload, "download-artifact": self._download}
            known |= {"cache/restore": self._restore_cache, "cache/save": self._save_cache}
            return known[step["uses"].removeprefix("actions/").partition("@")[0]](given, job), {}
        path = job.folder / "work" / step["uses"]
        action = self._read(path / "action.yml")
        assert given.keys() <= action["inputs"].keys()
        inputs = {**{name: about.get("default") for name, about in action["inputs"].items()}, **given}
        inner = {**contexts, "inputs": inputs, "steps": {}, "github": {**contexts["github"], "action_path": str(path)}}
        failed = self._steps(action["runs"]["steps"], inner, job)
        return not failed, {name: _text(about["value"], inner) for name, about in action["outputs"].items()}

    def _checkout(self, given, job):
        subprocess.run(["git", "clone", "-q", self._repository, job.folder / "work"], check=True)
        return True

    def _restore_cache(self, given, job):
        saved = sorted(self._caches.glob(f"{given['restore-keys']}*"), key=lambda path: path.stat().st_ctime_ns)
        if saved:
            shutil.copytree(saved[-1], given["path"], dirs_exist_ok=True)
        return True

    def _save_cache(self, given, job):
        assert "," not in given["key"]
        if not (self._caches / given["key"]).exists():  # a cache never changes
            shutil.copytree(given["path"], self._caches / given["key"])
        return True

    def _upload(self, given, job):
        source = Path(given["path"])
        names = [given["name"], *(path.name for path in source.rglob("*"))]
        assert not any(_BAD_IN_NAMES.search(name) or "/" in name for name in names), names
        if source.exists():
            shutil.copytree(source, self.artifacts / given["name"], ignore=shutil.ignore_patterns(".*"))
        return source.exists() or given.get("if-no-files-found") != "error"

    def _download(self, given, job):
        assert "name" in given or given["merge-multiple"] == "true"
        found = fnmatch.filter([path.name for path in self.artifacts.iterdir()], given.get("name") or given["pattern"])
        for name in found:
            shutil.copytree(self.artifacts / name, given["path"], dirs_exist_ok=True)
        return bool(found) or "pattern" in given


def _holds(condition, contexts, failed):
    text = (condition or "success()").removeprefix("${{").removesuffix("}}")
    asks_for_status = re.search(r"\b(always|failure|success|cancelled)\(", text)
    return bool(_evaluate(text, contexts, failed)) and bool(asks_for_status or not failed)


def _value(text, contexts):
    return _evaluate(text.removeprefix("${{").removesuffix("}}"), contexts)


def _text(value, contexts):
    def shown(found):
        return str(found).lower() if isinstance(found, bool) else str(found)

    return re.sub(r"\$\{\{(.*?)\}\}", lambda one: shown(_evaluate(one[1], contexts)), shown(value))


def _evaluate(expression, contexts, failed=False):
    def look_up(path):
        found = contexts
        for key in path.split("."):
            found = found.get(key, "") if isinstance(found, dict) else ""
        return found

    def translated(token):
        word = token[0]
        return _WORDS.get(word) or (f"look_up({word!r})" if word[0].isalpha() and word[-1] != "(" else word)

    functions = {
        "look_up": look_up,
        "always": lambda: True,
        "success": lambda: not failed,
        "failure": lambda: failed,
        "cancelled": lambda: False,
        "fromJSON": json.loads,
        "join": lambda items, between: between.join(items),
    }
    return eval(_TOKEN.sub(translated, expression).strip(), functions)

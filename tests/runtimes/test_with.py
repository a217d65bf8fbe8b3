"""The --with option, in real environments."""

import json
import shlex

import pytest

from support.engine import CONTAINER
from support.project import Project

pytestmark = pytest.mark.parametrize("runtime", [CONTAINER, "venv"])

PYPROJECT = """
    [build-system]
    requires = ["flit-core>=3"]
    build-backend = "flit_core.buildapi"
    [project]
    name = "six"
    version = "2.0.dev0"
    description = "A local copy"
"""


@pytest.mark.slow
def test_every_report_names_the_override_and_the_lock_stays(repo, tmp_path):
    tables = '[[matrix]]\npackages = { six = ["1.16.0"] }'
    repo.write("test_it.py", "import six\ndef test_version(): assert six.__version__ != 'uncommitted'")
    repo.tables(tables)
    repo.cli("lock")
    lock = repo.lock_text
    upstream = Project(tmp_path / "six")
    upstream.write("pyproject.toml", PYPROJECT)
    upstream.write("six.py", "__version__ = 'committed'")
    upstream.commit()
    upstream.write("six.py", "__version__ = 'uncommitted'")

    output = repo.run(tables, "--locked", "--with", "six=../six", exits=1).stdout
    cell = repo.results["six1.16.0"]
    assert (cell["axes"]["six"], cell["versions"]["six"], cell["tests"]["failed"]) == ("../six", "2.0.dev0", 1)
    reports = [repo.root / "reports" / name for name in ("results.json", "junit.xml", "summary.md", "index.html")]
    for text in (output, *(path.read_text() for path in reports)):
        assert "overridden by --with six=../six" in text

    [failure] = json.loads(reports[0].read_text())["failures"]
    repeat = shlex.split(failure["commands"]["repeat"])[1:]
    repo.cli(*repeat, exits=1)
    upstream.write("six.py", "__version__ = 'corrected'")
    repo.cli(*repeat)
    assert repo.lock_text == lock


@pytest.mark.slow
def test_a_missing_lock_is_not_written(repo):
    (repo.root / "matrix.lock").unlink(missing_ok=True)
    repo.run('[[matrix]]\npackages = { six = ["1.15.0"] }', "--with", "six=1.16.0")
    assert repo.results["six1.15.0"]["versions"]["six"] == "1.16.0"
    assert not (repo.root / "matrix.lock").exists()

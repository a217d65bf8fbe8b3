"""A cell gets its locked packages, whatever another cell or its own commands install."""

import uuid
from pathlib import Path

import pytest

from support.processes import running

venv = pytest.mark.parametrize("runtime", ["venv"])

MEDDLES = """
import os, pathlib, subprocess, sys, editable, removable

def test_meddles():
    pip = [sys.executable, "-m", "pip"]
    subprocess.check_call([*pip, "install", "--index-url", os.environ["INDEX"], "stowaway"])
    subprocess.check_call([*pip, "uninstall", "--yes", "removable"])
    with open(editable.__file__, "a") as file:
        file.write("EDITED = True")
"""
EXPECTS_THE_LOCK = """
import importlib.util, editable, removable

def test_as_locked():
    assert not importlib.util.find_spec("stowaway")
    assert not hasattr(editable, "EDITED")
"""


@venv
def test_what_a_test_does_to_its_environment_reaches_no_later_cell(repo, index):
    index.add("stowaway", "1.0")
    index.add("editable", "1.0")
    index.add("removable", "1.0")
    tables = f"""
        [[matrix]]
        indexes = {{ mine = "{index.url}" }}
        packages = {{ editable = {{ index = "mine" }}, removable = {{ index = "mine" }} }}
        env = {{ INDEX = "{index.url}" }}
    """
    repo.write("test_it.py", MEDDLES)
    repo.run(tables, exits=1)
    [result] = repo.results.values()
    assert (result["reason"]["code"], result["tests"]["passed"]) == ("wrong-version", 1)
    repo.write("test_it.py", EXPECTS_THE_LOCK)
    assert "installing" not in repo.run(tables).stderr


@venv
def test_a_manually_changed_environment_is_rebuilt(repo, index, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    index.add("editable", "2.0")
    index.add("removable", "2.0")
    tables = '[[matrix]]\npackages = { editable = "2.0", removable = "2.0" }'
    repo.tables(tables)
    built = Path(repo.cli("build", "--runtime", "venv", UV_INDEX=index.url).stdout.split()[1])
    [site] = built.glob("lib/*/site-packages")
    (site / "stowaway.py").touch()
    with (site / "editable/__init__.py").open("a") as file:
        file.write("EDITED = True")
    repo.write("test_it.py", EXPECTS_THE_LOCK)
    assert "installing" in repo.run(tables, UV_INDEX=index.url).stderr


@venv
def test_a_command_that_replaces_a_locked_version_is_noticed(repo, index):
    index.add("named", "1.0", "2.0", requires=["indirect<2"])
    index.add("indirect", "1.0", "2.0")
    install = f"pip install --no-deps --index-url {index.url}"
    tables = f"""
        packages = {{ named = "1.0" }}
        [[matrix]]
        name = "named"
        command = ["{install} named==2.0", "true", "{install} named==1.0"]
        [[matrix]]
        name = "indirect"
        command = "{install} indirect==2.0"
    """
    repo.run(tables, exits=1, UV_INDEX=index.url)
    assert repo.verdicts == {"named": ("failed", "wrong-version"), "indirect": ("passed", "passed")}
    assert "named should be 1.0 but is 2.0" in repo.results["named"]["reason"]["message"]
    assert repo.results["indirect"]["notes"] == ["indirect is locked at 1.0, but the cell replaced it with 2.0"]


USES_THE_SERVER = """
import os, pathlib, socket, time

def test_it_answers():
    while not pathlib.Path("port").exists():
        time.sleep(0.05)
    socket.create_connection(("127.0.0.1", int(pathlib.Path("port").read_text()))).close()
"""
SERVER = """
import os, pathlib, socket, time
listener = socket.create_server(("127.0.0.1", 0))
pathlib.Path("draft").write_text(str(listener.getsockname()[1]))
os.rename("draft", "port")
print("serving", flush=True)
time.sleep(600)
"""


def test_a_server_that_before_starts_lives_until_the_cell_ends(repo):
    mark = uuid.uuid4().hex
    repo.write("server.py", SERVER)
    repo.write("test_it.py", USES_THE_SERVER)
    repo.run(f'[[matrix]]\ntimeout = "2m"\nbefore = ["env -i $(command -v python) server.py {mark} &", "true"]')
    assert "serving" in repo.log(*repo.results)
    assert not running(mark)

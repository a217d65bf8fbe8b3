"""Locking the project's own dependencies, and expanding version ranges into several cells."""

import json

import pytest

pytestmark = pytest.mark.usefixtures("only_this_index")

DEFAULTS = '[defaults]\npython = "3.12.4"\n'
PROJECT = """
[project]
name = "mine"
version = "1"
requires-python = ">=3.10"
dependencies = ["lib>=1.1,<2"]
optional-dependencies = { test = ["helper"], all = ["mine[test]"], docs = ["absent"] }
[dependency-groups]
base = ["grouped"]
ci = [{ include-group = "base" }]
"""


@pytest.fixture
def lock(project, index):
    index.add("lib", "1.0.0", "1.1.0", "1.1.1", "1.2.0", "2.0.0")
    index.add("lib", "3.0.0", python=">=3.13")
    index.add("wheel", "1.0.0")
    index.add("helper", "1.0.0", requires=["mine"])
    index.add("grouped", "1.0.0", "2.0.0")
    project.write("pyproject.toml", PROJECT)

    def run(table, *, exits=0):
        project.matrix(f"{DEFAULTS}[[matrix]]\n{table}")
        return project.cli("lock", exits=exits)

    return run


@pytest.mark.parametrize(
    ("pick", "releases"),
    [("all", "1.1.0 1.1.1 1.2.0 2.0.0"), ("minors", "1.1.1 1.2.0 2.0.0"), ("ends", "1.1.0 2.0.0")],
)
def test_pick_makes_a_cell_for_each_release_and_follows_the_lock(project, index, lock, pick, releases):
    bounds = ">=1.1" if pick == "ends" else ">=1.1,<3"
    lock(f'packages = {{ lib = {{ range = "{bounds}", pick = "{pick}" }} }}')
    index.add("lib", "2.5.0")
    index.requests.clear()
    cells = json.loads(project.cli("plan", "--json").stdout)["cells"]
    assert [project.pins(cell["id"])["lib"] for cell in cells] == releases.split()
    assert not index.requests


def test_extras_and_groups_are_locked_and_the_project_itself_is_not(project, lock):
    project.write("bounds.txt", "-c inner.txt")
    project.write("inner.txt", "grouped<2\nnever-asked-for<2")
    lock('project = ".[all]"\nrequirements = ["pyproject.toml:ci", "bounds.txt"]')
    pins = project.pins("py3.12.4")
    assert pins.items() >= {"lib": "1.2.0", "helper": "1.0.0", "grouped": "1.0.0"}.items()
    assert "mine" not in pins


def test_only_a_change_of_dependencies_makes_the_lock_stale(project, lock):
    lock('project = "."')
    project.write("pyproject.toml", PROJECT.replace('version = "1"', 'version = "2"'))
    project.cli("run", "--locked", exits=3)
    project.write("pyproject.toml", PROJECT.replace("<2", "<1.2"))
    assert "stale" in project.cli("run", "--locked", exits=2).stderr


def test_a_cap_conflicts_with_the_axis_until_it_is_ignored(project, lock):
    table = 'project = "."\npackages = { lib = "2.0.0" }'
    errors = lock(table, exits=1).stderr
    assert "pyproject.toml" in errors
    assert "ignore-bounds" in errors
    lock(f'{table}\nignore-bounds = "LIB"')
    assert project.pins("py3.12.4")["lib"] == "2.0.0"


@pytest.mark.parametrize(
    ("table", "content", "words"),
    [
        ('project = ".[tests]"', "", 'did you mean "test"?'),
        ('project = "src"', "", "has no pyproject.toml or setup.py"),
        ('requirements = "requirement.txt"', "", 'did you mean "requirements.txt"?'),
        ('requirements = "pyproject.toml:CI2"', "", "not a dependency group"),
        ('requirements = "requirements.txt"', "lib\nlib => 2", 'requirements.txt:2: "lib => 2" is not a requirement'),
        ('requirements = "requirements.txt"', "-r requirements.txt", "includes itself"),
        ('requirements = "requirements.txt"', "-i ./wheels", "not an http or https URL"),
    ],
)
def test_a_reference_to_something_that_the_project_lacks_is_an_error(project, lock, table, content, words):
    project.write("requirements.txt", content)
    assert words in lock(table, exits=2).stderr

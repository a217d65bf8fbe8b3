"""Projects in the layouts of several tools, locked by the real command against a real index."""

import shutil

import pytest

from support.index import Index, wheel
from support.project import Project

pytestmark = pytest.mark.usefixtures("only_this_index")

PROJECT = '[project]\nname = "mine"\nversion = "1"\n'
# It has no dependencies, and writes the requirements in deps/base.txt into the metadata.
BACKEND = """
import pathlib

def prepare_metadata_for_build_wheel(folder, config_settings=None):
    info = pathlib.Path(folder, "mine-1.dist-info")
    info.mkdir()
    needs = pathlib.Path("deps/base.txt").read_text()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\\nName: mine\\nVersion: 1\\nRequires-Dist: {needs}\\n")
    return info.name
"""


@pytest.fixture
def lock(project, index):
    index.add("six", "1.15.0", "1.16.0", "1.17.0")
    index.add("wheel", "1.0.0")

    def run(table, files, **env):
        for name, text in files.items():
            project.write(name, text)
        project.matrix(f'[[matrix]]\npython = "3.12.4"\n{table}')
        project.cli("lock", **env)
        return project.pins("py3.12.4")

    return run


def repository(path, name):
    upstream = Project(path)
    upstream.write("pyproject.toml", f'[project]\nname = "{name}"\nversion = "0.1"')
    return f"file://{path}", upstream.commit()


@pytest.mark.parametrize(
    ("entry", "content"),
    [
        ("pyproject.toml", PROJECT + 'dependencies = ["six==1.16.0"]'),
        ("pyproject.toml", PROJECT + 'dependencies = ["six"]\n[tool.uv]\nconstraint-dependencies = ["six<1.17"]'),
        (
            "pyproject.toml:test",
            '[tool.hatch.envs]\ntest.dependencies = ["six==1.16.0"]\ndocs.dependencies = ["six==1.15.0"]',
        ),
        ("pyproject.toml:test", '[tool.poetry.group.test.dependencies]\nsix = "~1.16"'),
        ("tox.toml", '[env_run_base]\ndeps = ["pytest", "six==1.16.0"]'),
        ("environment.yml", "dependencies: [python=3.11, cudatoolkit=11.8, six=1.16, pip]"),
        ("Pipfile", '[[source]]\nname = "pypi"\nurl = "https://pypi.org/simple"\n[packages]\nsix = "==1.16.0"'),
    ],
)
def test_the_version_that_the_project_names_is_locked(lock, entry, content):
    assert lock(f'requirements = "{entry}"', {entry.partition(":")[0]: content})["six"] == "1.16.0"


def test_a_git_source_replaces_the_indexs_package_of_that_name(lock, tmp_path):
    url, commit = repository(tmp_path / "fork", "six")
    pyproject = PROJECT + f'dependencies = ["six"]\n[tool.uv.sources]\nsix = {{ git = "{url}", branch = "main" }}'
    assert lock('project = "."', {"pyproject.toml": pyproject})["six"] == f"0.1 @ git+{url}@{commit}"


def test_the_name_of_a_bare_git_url_is_resolved_once_and_then_read_from_the_lock(project, lock, tmp_path):
    url, commit = repository(tmp_path / "Research-Code", "example-layers")
    pins = lock('requirements = "requirements.txt"', {"requirements.txt": f"git+{url}@main"})
    assert pins["example-layers"] == f"0.1 @ git+{url}@{commit}"
    for folder in ("Research-Code", "cache", "uv"):
        shutil.rmtree(tmp_path / folder)
    assert "is unchanged" in project.cli("lock").stderr


def test_an_extra_index_competes_with_the_default_and_its_login_stays_out_of_the_lock(project, lock):
    with Index(login="me:hunter2") as private:
        private.add("inhouse", "1.0")
        private.add("six", "1.0.0")
        requirements = f"--extra-index-url http://${{LOGIN}}@{private.host}/simple\nsix==1.16.0\ninhouse"
        pins = lock('requirements = "requirements.txt"', {"requirements.txt": requirements}, LOGIN="me:hunter2")
    assert (pins["six"], pins["inhouse"]) == ("1.16.0", "1.0")
    assert "hunter2" not in project.lock_text


def test_a_supplemental_source_is_only_for_what_the_default_index_lacks(index, lock):
    index.add("six", "9.0", at="more")
    index.add("inhouse", "1.0", at="more")
    pyproject = f"""
        [tool.poetry]
        package-mode = false
        dependencies = {{ six = "*", inhouse = "*" }}
        source = [{{ name = "more", url = "{index.root}/more", priority = "supplemental" }}]
    """
    pins = lock('requirements = "pyproject.toml"', {"pyproject.toml": pyproject})
    assert (pins["six"], pins["inhouse"]) == ("1.17.0", "1.0")


def test_a_find_links_page_is_searched(index, lock):
    filename, index.files["/links/kernels-1.0-py3-none-any.whl"] = wheel(
        "kernels", "1.0", "py3-none-any", (), ">=3", {}
    )
    index.files["/links/index.html"] = f'<a href="{filename}">{filename}</a>'.encode()
    table = 'requirements = "requirements.txt"'
    assert lock(table, {"requirements.txt": f"-f {index.root}/links/index.html\nkernels"})["kernels"] == "1.0"


def test_a_change_to_any_file_that_the_backend_reads_is_seen(lock):
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    files = {"pyproject.toml": system, "backend.py": BACKEND, "deps/base.txt": "six<1.16"}
    assert lock('project = "."', files)["six"] == "1.15.0"
    assert lock('project = "."', {"deps/base.txt": "six>=1.17"})["six"] == "1.17.0"


@pytest.mark.usefixtures("lock")
def test_a_change_to_the_projects_own_lock_makes_the_matrixs_lock_stale(project):
    pylock = 'lock-version = "1.0"\ncreated-by = "pip"\n[[packages]]\nname = "six"\nversion = "{}"'
    project.write("requirements.txt", "six")
    project.matrix('[[matrix]]\npython = "3.12.4"\nresolution = "locked"\nrequirements = "requirements.txt"')
    assert "needs the project's own lock" in project.cli("lock", exits=2).stderr
    project.write("pylock.toml", pylock.format("1.15.0"))
    project.cli("lock")
    assert project.pins("py3.12.4-locked")["six"] == "1.15.0"
    project.write("pylock.toml", pylock.format("1.16.0"))
    assert "stale" in project.cli("build", "--locked", exits=2).stderr
    project.cli("lock")
    assert project.pins("py3.12.4-locked")["six"] == "1.16.0"

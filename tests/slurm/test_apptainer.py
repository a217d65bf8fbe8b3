"""What a cell sees under Apptainer, and where its image comes from."""

import json
import os
import site
import subprocess
from pathlib import Path

import pytest

from support.gpus import fake_driver

both = pytest.mark.parametrize("runtime", ["apptainer", "slurm"])

ISOLATED = """
import importlib.util, os, pathlib, subprocess, sys, pytest

def test_an_ordinary_user():
    assert os.getuid() == int(os.environ["USER_ID"]) != 0

def test_no_home_or_project():
    assert not os.path.exists(os.environ["PRIVATE_FILE"])
    assert not os.path.exists(os.environ["PROJECT"])
    (pathlib.Path.home() / "written").touch()

def test_no_variables():
    assert "leaked" not in " ".join(os.environ.values())
    assert os.environ["PASSED"] == "a 'b' $(c)\\nd"

def test_no_packages():
    assert not importlib.util.find_spec("from_home")

def test_the_image_cannot_be_changed():
    with pytest.raises(OSError):
        open(sys.prefix + "/stowaway", "w")

@pytest.mark.parametrize("directory", ["/tmp", "/dev/shm"])
def test_room_for_temporary_files(directory):
    pathlib.Path(directory, "large").write_bytes(bytes(100 * 2**20))

def test_mounts():
    assert pathlib.Path("data/given.txt").read_text() == "given"
    with pytest.raises(OSError):
        open("data/more.txt", "w")
"""


@both
def test_nothing_of_the_user_leaks_into_the_cell(repo, runtime, shared, built):
    version = ".".join(built.lock_text.partition('python = "')[2].split(".")[:2])
    packages = Path(site.getuserbase(), f"lib/python{version}/site-packages")
    packages.mkdir(parents=True, exist_ok=True)
    (packages / "from_home.py").touch()
    (data := shared / "a,b 'c'").mkdir()
    (data / "given.txt").write_text("given")
    repo.write("test_it.py", ISOLATED)
    tables = f"""
        [[matrix]]
        name = "isolated"
        pass-env = "PASSED"
        mounts = "{data}:/dlc-matrix/code/data:ro"
        env = {{ USER_ID = "{os.getuid()}", PRIVATE_FILE = "{packages}", PROJECT = "{repo.root}" }}
    """
    leaks = dict.fromkeys(["PLAIN", "APPTAINERENV_MORE", "SINGULARITYENV_OLD", "SBATCH_EXPORT"], "leaked")
    repo.run(tables, runtime=runtime, PASSED="a 'b' $(c)\nd", APPTAINER_BIND=str(Path.home()), **leaks)
    assert repo.results["isolated"]["tests"]["passed"] == 8


def test_a_cell_gets_only_its_leased_gpus(repo, gpus, tmp_path):
    uuids = gpus(2)
    (driver := tmp_path / "driver").mkdir()
    repo.write("test_it.py", "import os\ndef test_it(): print('sees', repr(os.environ['CUDA_VISIBLE_DEVICES']))")
    tables = f"""
        [[matrix]]
        gpus = [0, 1]
        pytest-args = "-s"
        mounts = "{fake_driver(driver, uuids)}:/driver"
        env.LD_LIBRARY_PATH = "/driver"
    """
    repo.run(tables, runtime="apptainer", CUDA_VISIBLE_DEVICES=uuids[1])
    assert "sees ''" in repo.log("gpus0")
    assert "sees '1'" in repo.log("gpus1")


def test_an_image_is_pulled_once_without_an_engine_and_cleaned(repo, registry, no_engine, shared, tmp_path):
    repo.in_process = False  # a process protects its images from `clean` for as long as it lives
    tables = f'[[matrix]]\nname = "pulled"\nregistry = "{registry.address}/cells"\nslurm.images = "{shared}"'
    login = {**no_engine, **registry.login, "DLC_MATRIX_CACHE": str(tmp_path / "cache")}
    repo.run(tables, exits=3, **login)
    assert repo.verdicts == {"pulled": ("not-run", "no-image")}
    assert "dlc-matrix build pulled" in repo.results["pulled"]["reason"]["message"]

    tag = repo.cli("build", **registry.login).stdout.split()[1]
    assert "Apptainer image" in repo.run(tables, **login).stderr
    [image] = shared.glob(f"{tag.partition(':')[2]}-*")
    assert "Apptainer image" not in repo.run(tables, runtime="apptainer", **login).stderr

    (colleague := shared / "dlc-matrix-1000").mkdir()
    assert "removed image" not in repo.cli("clean", **login).stdout
    colleague.rmdir()
    assert f"removed image {image}" in repo.cli("clean", **login).stdout
    assert not image.exists()


def test_a_project_installs_in_an_image_whose_python_is_a_virtual_environment(repo, built, engine, unique):
    dockerfile = f"""
        FROM {built.image}
        RUN python -m venv --without-pip /venv && cp -r /opt/conda/lib/python3.??/site-packages /venv/lib/python3.??
        ENV PATH=/venv/bin:/usr/bin:/bin
    """
    name = f"venv-{unique}:1"
    subprocess.run(["docker", "build", "--quiet", "--tag", name, "-"], input=dockerfile, text=True, check=True)
    repo.write("pyproject.toml", '[project]\nname = "own"\nversion = "1"')
    repo.write("src/own/__init__.py", "")
    repo.write("test_it.py", "import own, sys\ndef test_it(): assert sys.prefix == '/venv'")
    repo.matrix(f'[[matrix]]\nimage = "{name}"\nproject = "."')
    try:
        repo.cli("run", "--runtime", "apptainer")
    finally:
        engine.remove_image(name)


def test_a_shell_has_the_code_and_removes_its_files(repo, shared):
    repo.tables('[[matrix]]\nname = "one"\npass-env = "MINE"\nmemory = "2g"')
    script = "pytest -q; echo $MINE in $DLC_MATRIX_CELL; touch litter; exit 7"
    finished = subprocess.run(
        [*repo.command, "shell", "one", "--runtime", "apptainer"],
        cwd=repo.root,
        env={**os.environ, "MINE": "passed on", "TMPDIR": str(shared)},
        input=script,
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.returncode == 7, finished.stderr
    assert "memory is ignored" in finished.stderr
    assert "1 passed" in finished.stdout
    assert "passed on in one" in finished.stdout
    assert not [*shared.iterdir(), *repo.root.glob("litter")]


def test_doctor_names_what_is_missing(repo, no_engine):
    def examine(**env):
        found = repo.cli("doctor", "--runtime", "apptainer", "--json", exits=3, **no_engine, **env).stdout
        return {finding["check"]: finding for finding in json.loads(found)["checks"]}

    repo.tables("[[matrix]]")
    found = examine()
    assert found["apptainer"]["message"].startswith("Apptainer 1.")
    assert (found["images"]["level"], found["engine"]["level"]) == ("fault", "unchecked")
    assert "no apptainer on PATH" in examine(PATH="/usr/bin:/bin")["apptainer"]["message"]

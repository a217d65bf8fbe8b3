"""The install step and the shell, in containers."""

import subprocess

from dlc_matrix.cli.main import main
from dlc_matrix.engines.base import find_image_id
from dlc_matrix.runtimes import docker

INSTALLED = """
import os, pathlib

def test_the_install_came_along():
    assert pathlib.Path("/opt/built").read_text() == "hush"
    assert pathlib.Path("built.txt").exists()
    assert not pathlib.Path("/dlc-matrix/harness/installer.json").exists()
"""


def test_the_code_is_installed_without_a_gpu_and_tested_in_a_second_container(repo, gpus, engine, monkeypatch, unique):
    """The engine has no GPU, so this test records each GPU request and then removes it."""
    [uuid], seen, created = gpus(1), [], docker.created

    def without_cards(engine, container, cell):
        seen.append((container.gpus, container.image, engine.api.inspect_image(container.image)["Config"]["Env"]))
        return created(engine, docker.dataclasses.replace(container, gpus=()), cell)

    monkeypatch.setattr(docker, "created", without_cards)
    monkeypatch.setenv("TOKEN", "hush")
    monkeypatch.chdir(repo.root)
    repo.write("test_it.py", INSTALLED)
    driver = "int cuInit(unsigned f) { return 0; } int cuDeviceGetCount(int *n) { *n = 1; return 0; }"
    repo.write("driver.c", driver)
    repo.tables(f"""
        [[matrix]]
        name = "{unique}"
        gpus = 1
        pass-env = "TOKEN"
        install = ["printf $TOKEN > /opt/built; touch built.txt", "cc -shared -fPIC driver.c -o /usr/lib/libcuda.so.1"]
    """)
    assert main(["run"]) == 0
    (first_cards, _, _), (second_cards, installed, variables) = seen
    assert (first_cards, second_cards) == ((), (uuid,))
    assert "hush" not in str(variables)
    assert not find_image_id(engine, installed)


def test_shell_opens_in_the_prepared_code_and_exits_as_the_shell_does(repo):
    repo.write("sub/a.txt", "")
    repo.tables('[[matrix]]\nname = "cell"\nworkdir = "sub"\nbefore = "echo ready > sub/b.txt"')
    typed = "echo got $(cat b.txt) in $DLC_MATRIX_CELL; pytest -q ../test_it.py; exit 7"
    shell = subprocess.run([*repo.command, "shell", "cell"], cwd=repo.root, input=typed, capture_output=True, text=True)
    assert shell.returncode == 7, shell
    assert "got ready in cell" in shell.stdout
    assert "1 passed" in shell.stdout
    assert not (repo.root / "sub/b.txt").exists()

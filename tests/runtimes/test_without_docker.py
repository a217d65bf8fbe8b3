import platform

import pytest

from support.gpus import fake_driver

venv, host = (pytest.mark.parametrize("runtime", [name]) for name in ("venv", "host"))


@venv
def test_with_substitutes_a_missing_engine_falls_back_to_venv_and_is_reported(repo):
    repo.tables('[[matrix]]\nname = "a"\nsubstitutes = true\n[[matrix]]\nname = "b"')
    assert "venv" in repo.cli("run", exits=3).stdout
    assert repo.verdicts == {"a": ("partial", "deviations"), "b": ("not-run", "no-engine")}
    assert repo.results["a"]["deviations"] == [{"kind": "runtime", "wanted": "docker", "got": "venv"}]
    assert repo.junit("a").outcomes["dlc-matrix::deviation[runtime]"] == "skipped"
    assert "venv" in (repo.root / "reports/summary.md").read_text()
    for flags in (["--strict"], ["--runtime", "docker"]):
        repo.cli("run", "a", *flags, exits=3)
        assert repo.verdicts == {"a": ("not-run", "no-engine")}


@venv
def test_settings_that_need_a_container_are_refused_or_reported_as_deviations(repo, tmp_path):
    tables = f'setup = "touch {tmp_path}/ran"\nmemory = "1g"\n[[matrix]]\nname = "a"\nsubstitutes = true\n'
    repo.run(f'{tables}[[matrix]]\nname = "b"', exits=3)
    assert repo.verdicts == {"a": ("partial", "deviations"), "b": ("not-run", "unsupported")}
    assert [found["kind"] for found in repo.results["a"]["deviations"]] == ["setup", "memory"]
    assert not (tmp_path / "ran").exists()


@venv
def test_a_venv_cell_sees_none_of_the_callers_variables(repo):
    repo.run("[[matrix]]\ncommand = 'test -z \"$SECRET\"'", SECRET="hush")
    assert [*repo.verdicts.values()] == [("passed", "passed")]


@host
def test_host_makes_one_cell_of_what_is_installed_with_no_network_and_no_lock(repo):
    tables = '[[matrix]]\npython = ["3.9", "3.10"]\npackages = { pytest = ["7.0.0", "8.0.0"] }'
    repo.run(tables, HTTPS_PROXY="http://127.0.0.1:9", https_proxy="http://127.0.0.1:9")
    assert repo.verdicts == {"host": ("passed", "passed")}
    assert repo.results["host"]["axes"] == {
        "python": platform.python_version(),
        "pytest": pytest.__version__,
        "gpus": "0",
    }
    assert not (repo.root / "matrix.lock").exists()

    assert "lacks absent" in repo.run('[[matrix]]\npackages = { absent = "1" }', exits=3).stdout


SEES = """
import os, pathlib, pytest

@pytest.mark.parametrize("n", range(6))
def test_cards(n):
    assert pathlib.Path("at-install.txt").read_text() == "[]"
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    assert os.environ["PYTEST_XDIST_WORKER_COUNT"] == "3"
    pathlib.Path(os.environ["DLC_MATRIX_ARTIFACTS"], os.environ["CUDA_VISIBLE_DEVICES"]).touch()
"""


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("runtime", ["venv", "host"])
def test_three_workers_share_two_gpus_of_the_model_and_the_install_step_gets_none(repo, gpus, tmp_path):
    uuids = gpus(4, names=["NVIDIA A10G", "NVIDIA A100-SXM4-80GB", "NVIDIA A10G"])
    repo.write("test_it.py", SEES)
    tables = """
        [[matrix]]
        gpus = 2
        gpu-model = ["a10", "T4"]
        workers = 3
        install = 'printf "[$CUDA_VISIBLE_DEVICES]" > at-install.txt'
    """
    repo.run(tables, exits=3, LD_LIBRARY_PATH=fake_driver(tmp_path, uuids))
    assert [*repo.verdicts.values()] == [("passed", "passed"), ("not-run", "no-gpu")]
    assert [path.name for path in repo.root.glob("reports/cells/*/artifacts/*")] == ["0,2"]


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("runtime", ["host"])
def test_the_install_and_the_tests_of_a_gpu_cell_share_one_timeout(repo, gpus, tmp_path):
    gpus(1)
    # Each step fits in the timeout by itself, and the two together do not.
    tables = '[[matrix]]\ngpus = 1\ntimeout = "5s"\ninstall = "sleep 3"\ncommand = "sleep 3"'
    repo.run(tables, exits=1, LD_LIBRARY_PATH=fake_driver(tmp_path))
    assert [*repo.verdicts.values()] == [("timed-out", "timeout")]


@venv
def test_a_retry_adds_to_the_coverage_of_the_first_try(repo):
    repo.write("lib.py", "def steady():\n    return 1\ndef shaky():\n    return 2")
    flaky = "def test_b(): assert lib.shaky() and (os.path.exists('once') or open('once', 'w').close())"
    repo.write("test_it.py", f"import os, lib\ndef test_a(): assert lib.steady()\n{flaky}")
    repo.run(
        '[[matrix]]\nretries = 1\npackages = { pytest-cov = "latest" }\npytest-args = "--cov=lib --cov-fail-under=100"'
    )
    assert repo.results["default"]["flaky"] == ["test_it.py::test_b"]


@pytest.mark.integration
@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("runtime", ["host"])
def test_with_one_bad_gpu_among_four_all_six_cells_get_their_true_verdict(repo, gpus, tmp_path):
    uuids = gpus(4)
    repo.write(
        "test_it.py",
        "import os\ndef test_it(): assert '0' not in os.environ['CUDA_VISIBLE_DEVICES'] and os.environ['N'] != '4'",
    )
    tables = "".join(f'[[matrix]]\nname = "c{n}"\ngpus = {1 + n % 2}\nenv.N = {n}\n' for n in range(6))
    repo.run(tables, exits=1, LD_LIBRARY_PATH=fake_driver(tmp_path, uuids, bad=uuids[:1]))
    assert [status for status, _ in repo.verdicts.values()] == ["passed"] * 4 + ["failed", "passed"]
    assert f"{uuids[0]}) failed for this cell" in (repo.root / "reports/summary.md").read_text()


@pytest.mark.parametrize("runtime", ["host"])
def test_the_host_runtime_works_without_uv(repo, tmp_path):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/uv.py").write_text("raise ImportError")
    repo.in_process = False
    repo.run('[[matrix]]\nbefore = "true"', PYTHONPATH=str(tmp_path / "hidden"))
    assert [*repo.verdicts.values()] == [("passed", "passed")]

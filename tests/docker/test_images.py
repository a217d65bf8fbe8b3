import shutil
import subprocess

import pytest

from dlc_matrix.engines.docker_cli import find_buildkit_client
from support.index import Index, closed_port
from support.project import CHECKOUT


def test_a_second_build_does_nothing_and_an_edit_rebuilds_nothing(repo, unique, discard):
    repo.tables(f"[[matrix]]\nsetup = \"echo '{unique}' > /made\"")
    first = repo.cli("build")
    discard(first.stdout.split()[1])
    building = [line for line in first.stderr.splitlines() if "building" in line]
    assert building == ["building 1 setup command for default"]
    repo.write("test_it.py", f"def test_made(): assert open('/made').read().strip() == '{unique}'")
    second = repo.cli("build")
    assert second.stdout == first.stdout
    assert "building" not in second.stderr + repo.cli("run").stderr
    assert repo.junit("default").outcomes == {"test_it::test_made": "passed"}


@pytest.mark.slow
def test_a_version_that_setup_changed_fails_the_cell(repo, discard):
    repo.tables('[[matrix]]\npackages = { iniconfig = "latest" }\nsetup = "pip install iniconfig==1.1.1"')
    repo.cli("run", exits=1)
    discard(repo.results["default"]["image"])
    assert repo.verdicts == {"default": ("failed", "wrong-version")}
    assert repo.results["default"]["versions"]["iniconfig"] == "1.1.1"


@pytest.mark.slow
def test_python_3_6_with_and_without_xdist(repo):
    repo.write(
        "test_it.py",
        """
        import sys, pytest, six
        @pytest.mark.requires("six>=1.16")
        def test_old(record_metric):
            record_metric("minor", sys.version_info[1])
        @pytest.mark.gpus(1)
        def test_gpu(): assert False
        """,
    )
    table = '[[matrix]]\nname = "{}"\npython = 3.6\nworkers = {}\npackages = {{ six = "1.16.0" }}\n'
    repo.tables(table.format("serial", 0) + table.format("xdist", 2))
    repo.cli("run")
    assert len({cell["image"] for cell in repo.results.values()}) == 1
    for name, cell in repo.results.items():
        assert (cell["status"], cell["metrics"][0]["value"], cell["imported"]) == ("passed", 6, {"six": "1.16.0"})
        assert repo.junit(name).properties["python"].startswith("3.6.")
    subprocess.run(["sh", "-c", repo.cli("command", "serial").stdout], check=True)


@pytest.fixture
def certificate(tmp_path):
    """A company's own authority, and a server certificate from it."""

    def openssl(*words):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-days", "2"]
        subprocess.run(["openssl", "req", "-x509", *key, *words], cwd=tmp_path, check=True, capture_output=True)

    openssl("-subj", "/CN=Company", "-keyout", "ca.key", "-out", "ca.pem")
    leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    openssl("-subj", "/CN=index", "-CA", "ca.pem", "-CAkey", "ca.key", *leaf, "-keyout", "s.key", "-out", "s.pem")
    (tmp_path / "server.pem").write_text((tmp_path / "s.key").read_text() + (tmp_path / "s.pem").read_text())
    return tmp_path / "ca.pem", tmp_path / "server.pem"


@pytest.mark.slow
def test_a_private_index_reaches_the_build_and_stays_out_of_the_image(repo, certificate, unique, discard):
    authority, server = certificate
    with Index(login=f"me:pw{unique}", certificate=server) as private:
        private.add("company-lib", "1.0.0", files={"company_lib/data.txt": f"shipped{unique}"})
        repo.tables('[[matrix]]\npackages = { company-lib = "latest" }\nsetup = "pip download -d /tmp company-lib"')
        repo.write("test_it.py", "def test_it(): import company_lib")
        extra = {"PIP_EXTRA_INDEX_URL": private.url, "UV_INDEX": "", "UV_EXTRA_INDEX_URL": ""}
        finished = repo.cli("run", PIP_CERT=str(authority), **extra)
    image = repo.results["default"]["image"]
    discard(image)
    assert repo.junit("default").properties["company-lib"] == "1.0.0"
    saved = subprocess.run(["docker", "save", image], capture_output=True, check=True).stdout
    assert f"shipped{unique}".encode() in saved
    written = finished.stdout + finished.stderr + repo.lock_text + repo.log("default")
    for secret in (f"pw{unique}", authority.read_text().splitlines()[-3]):
        assert secret.encode() not in saved
        assert secret not in written
    assert private.host.encode() not in saved
    assert private.host not in repo.lock_text


TORCH = {"torch/version.py": "cuda = '12.6'\n"}


@pytest.mark.slow
def test_cells_share_a_framework_from_its_own_cuda_index(repo, index, engine):
    index.add("torch", "2.8.0+cu126", at="whl/cu126", files=TORCH, requires=["triton"])
    # PyTorch's index has its own triton, under the same file name as the one that the lock takes from PyPI.
    index.add("triton", "3.4.0")
    index.add("triton", "3.4.0", at="whl/cu126", files={"triton/__init__.py": "raise ImportError"})
    repo.write("test_it.py", "def test_it(): import torch, triton")
    repo.tables(f"""
        [[matrix]]
        torch = "2.8.0"
        cuda = "12.6"
        without-gpu = "cpu"
        indexes = {{ pytorch = "{index.root}/whl" }}
        packages = {{ six = ["1.16.0", "1.17.0"] }}
    """)
    repo.cli("run")
    for name in repo.results:
        assert repo.junit(name).properties.items() >= {"torch": "2.8.0+cu126", "cuda": "12.6"}.items()
    first, second = (engine.api.inspect_image(cell["image"])["RootFS"]["Layers"] for cell in repo.results.values())
    assert first[:-1] == second[:-1]
    assert first[-1] != second[-1]


def test_without_a_registry_only_substitutes_get_a_debian_base(repo, unavailable):
    if not shutil.which("apt-get"):
        unavailable("a base is bootstrapped with apt")
    wanted = f"127.0.0.1:{closed_port()}/cuda:12"
    table = f'[[matrix]]\nname = "{{}}"\nbase = "{wanted}"\nsubstitutes = {{}}\n'
    repo.matrix(table.format("may", "true") + table.format("may-not", "false"))
    repo.cli("run", exits=3)
    assert repo.verdicts == {"may": ("partial", "deviations"), "may-not": ("not-run", "no-registry")}
    assert repo.results["may"]["deviations"] == [{"kind": "base", "wanted": wanted, "got": "debian12, bootstrapped"}]


@pytest.mark.slow
def test_a_base_is_pulled_and_a_mistyped_one_is_never_substituted(repo, base, registry, discard):
    remote = registry.hold(base, "base:1")
    discard(remote)
    table = '[[matrix]]\nname = "{}"\nbase = "{}"\nsubstitutes = true\n'
    repo.matrix(table.format("right", remote) + table.format("typo", f"{registry.address}/base:2"))
    assert f"pulled base {remote}" in repo.cli("run", exits=1, **registry.login).stderr
    assert repo.verdicts == {"right": ("passed", "passed"), "typo": ("build-failed", "no-such-base")}


@pytest.mark.slow
def test_a_dockerfile_can_be_built_manually(built, project, unique, discard):
    project.write("setup.sh", "touch /by-hand")
    tag = f"dlc-matrix-test:{unique}"
    discard(tag)
    words = ["-f", CHECKOUT / "Dockerfiles/setup.Dockerfile", "--build-arg", f"BASE={built.image}", "-t", tag]
    subprocess.run(["env", "DOCKER_BUILDKIT=1", find_buildkit_client(), "build", *words, project.root], check=True)
    assert subprocess.run(["docker", "run", "--rm", tag, "test", "-f", "/by-hand"], check=False).returncode == 0

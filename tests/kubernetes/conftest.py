"""These tests need exclusive use of a real single-node cluster, which `tox -e kubernetes` starts."""

import os
import shutil
import subprocess
import uuid

import pytest

from support.cluster import REGISTRY, admin, apply, objects, until
from support.gpus import fake_driver, fake_nvidia_smi


@pytest.fixture(autouse=True)
def nothing_left_behind(unavailable):
    if not REGISTRY:
        unavailable("needs the cluster of scripts/cluster")
    yield
    try:
        until(lambda: not objects("jobs,pods,secrets"), seconds=90)
    finally:
        admin("delete", "jobs", "--all")


@pytest.fixture
def repo(project, built, base):
    """A project with one passing test. `repo.tables(...)` writes its matrix, and `repo.run(...)` runs that too."""
    shutil.copy(built.root / "matrix.lock", project.root)
    project.write("test_it.py", "def test_ok(): pass")
    project.tables = lambda text: project.matrix(f'[defaults]\nbase = "{base}"\nregistry = "{REGISTRY}"\n{text}')
    project.launch = lambda *arguments, **env: project.start("run", "--runtime", "kubernetes", *arguments, **env)

    def run(tables, *arguments, **options):
        project.tables(tables)
        return project.cli("run", "--runtime", "kubernetes", *arguments, **options)

    def printed(cell):
        return project.log(cell) if (project.root / "reports/cells" / cell / "log.txt").exists() else ""

    project.run, project.printed = run, printed
    return project


@pytest.fixture
def no_engine(tmp_path):
    return {"DOCKER_HOST": f"unix://{tmp_path}/none.sock", "DLC_MATRIX_CACHE": str(tmp_path / "cache")}


@pytest.fixture(scope="session")
def claim():
    """A function that copies a directory into a new PersistentVolumeClaim and returns the claim's name."""

    def make(directory):
        name = f"claim-{uuid.uuid4().hex[:8]}"
        path = f"/var/lib/cluster/{name}"
        subprocess.run(["docker", "cp", directory, f"{os.environ['TEST_CLUSTER_NODE']}:{path}"], check=True)
        both, size = {"accessModes": ["ReadWriteOnce"]}, {"storage": "1Gi"}
        apply("PersistentVolume", name, spec={**both, "capacity": size, "hostPath": {"path": path}})
        apply("PersistentVolumeClaim", name, spec={**both, "volumeName": name, "resources": {"requests": size}})
        return name

    return make


@pytest.fixture
def cards(claim, tmp_path, unavailable):
    """A function that returns matrix settings which mount fake driver files where GKE mounts the real ones."""
    if not shutil.which("cc"):
        unavailable("needs a C compiler")

    def settings(count, *, driver=True, **fields):
        directory = tmp_path / uuid.uuid4().hex
        directory.mkdir()
        uuids = fake_nvidia_smi(directory / "bin", count, **fields)
        script = directory / "bin/nvidia-smi"
        script.write_text("#!/usr/bin/env python\n" + script.read_text().partition("\n")[2])
        if driver:
            (directory / "lib64").mkdir()
            fake_driver(directory / "lib64", uuids)
        return f'kubernetes.volumes = "{claim(directory)}:/usr/local/nvidia:ro"'

    return settings

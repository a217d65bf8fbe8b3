"""Rebuilt DLCs and existing images. The frameworks are a few bytes each, from an index on loopback."""

import subprocess

import pytest

from dlc_matrix.engines.docker_cli import find_buildkit_client

DLC = "pytorch-training:2.7.1-gpu-py312-cu128-ubuntu22.04-sagemaker"
CELL = DLC.replace(":", "-")


def differences(output):
    rows = [line.split() for line in output.splitlines() if line.startswith(("  DIFFERS", "  substitute"))]
    return {kind: verdict for verdict, kind, *_ in rows}


@pytest.fixture
def derive(unique, discard, tmp_path):
    def build(parent, instructions, name):
        tag = name.format(unique)
        discard(tag)
        command = ["env", "DOCKER_BUILDKIT=1", find_buildkit_client(), "build", "-t", tag, "-"]
        subprocess.run(command, input=f"FROM {parent}\n{instructions}", text=True, check=True, capture_output=True)
        return tag

    return build


@pytest.mark.slow
def test_a_dlc_is_built_to_spec_and_an_altered_one_is_detected(repo, index, derive):
    index.add("torch", "2.7.1+cu128", at="whl/cu128", files={"torch/version.py": "cuda = '12.8'\n"})
    repo.write(
        "test_it.py",
        """
        import os, torch
        def test_conventions():
            assert os.environ["SAGEMAKER_TRAINING_MODULE"] == "sagemaker_pytorch_container.training:main"
            assert os.path.isdir("/opt/ml/model")
        """,
    )
    table = f'[[matrix]]\ndlc = "{DLC}"\nwithout-gpu = "cpu"\nindexes = {{ pytorch = "{index.root}/whl" }}\n'
    repo.tables(table)
    # The tests' base is Debian without nvcc.
    repo.cli("run", exits=1)
    assert repo.verdicts == {CELL: ("build-failed", "off-spec")}
    assert {deviation["kind"] for deviation in repo.results[CELL]["deviations"]} == {"os", "nvcc", "gpus"}
    assert differences(repo.cli("verify", exits=1).stdout) == {"os": "DIFFERS", "nvcc": "DIFFERS"}

    repo.tables(f"{table}substitutes = true")
    repo.cli("run")
    assert repo.verdicts == {CELL: ("partial", "deviations")}
    assert repo.junit(CELL).outcomes["dlc-matrix::deviation[nvcc]"] == "skipped"

    image = repo.results[CELL]["image"]
    spoil = (
        "ENV DLC_CONTAINER_TYPE=inference\nLABEL dlc_major_version=9\n"
        "RUN rm -r /opt/ml/model && touch /tmp/x && cd /opt/conda/lib/python3.12/site-packages && rm -r pluggy*"
        " && sed -i s/12.8/12.6/ torch/version.py && sed -i s/2.7.1/2.7.0/ torch-*/METADATA"
    )
    kept, spoiled = derive(image, "", "dlc-matrix-test:kept-{}"), derive(image, spoil, "dlc-matrix-test:spoiled-{}")
    subprocess.run(["docker", "tag", spoiled, image], check=True)
    try:
        found = differences(repo.cli("verify", exits=1).stdout)
    finally:
        subprocess.run(["docker", "tag", kept, image], check=True)
    assert found.keys() - {"os", "nvcc"} == {
        *("torch", "cuda", "lock", "pip-check", "environment", "labels", "layout", "leftovers")
    }


THEIRS = """
RUN uv pip uninstall --system pytest pytest-xdist && useradd trainer && mkdir /workspace && touch /workspace/theirs \\
 && cd /opt/conda/lib/python3.12/site-packages && sed -i 's/^Version: .*/Version: 1.9/' iniconfig-*/METADATA \\
 && mv iniconfig-* iniconfig-1.9.dist-info && rm /opt/conda/bin/uv
USER trainer
WORKDIR /workspace
ENTRYPOINT ["false"]
"""


@pytest.mark.slow
def test_an_existing_image_is_pulled_with_the_users_login_and_only_gains_pytest(
    project, built, derive, registry, discard, tmp_path
):
    remote = registry.hold(derive(built.image, THEIRS, "dlc-matrix-test:{}"), "team/trainer:1")
    cell = "image-team-trainer-1"
    project.matrix(f'[[matrix]]\nimage = "{remote}"\npackages = {{ six = "1.16.0" }}')
    project.write(
        "test_it.py",
        """
        import os, six
        def test_it():
            assert os.environ["OPT_OUT_TRACKING"] == "true"
            assert os.listdir("/workspace") == ["theirs"]
        """,
    )
    assert "docker login" in project.cli("run", exits=3, DOCKER_CONFIG=str(tmp_path / "nobody")).stdout
    project.cli("run", **registry.login)
    result = project.results[cell]
    discard(result["image"])
    discard(remote)
    assert (result["status"], result["versions"]["iniconfig"], result["imported"]) == (
        "passed",
        "1.9",
        {"six": "1.16.0"},
    )
    assert "pytest-xdist" not in result["versions"]
    listed = subprocess.check_output(["docker", "inspect", "--format", "{{.RepoDigests}}", remote], text=True)
    assert f"team/trainer@{result['digest']}" in listed
    assert project.junit(cell).properties["dlc-matrix.digest"] == result["digest"]
    subprocess.run(["sh", "-c", project.cli("command", cell).stdout], check=True)


def test_an_image_must_be_what_its_tag_says_and_have_a_python(project, built, base, derive):
    mislabelled = derive(built.image, "", "dlc-matrix-test-{}/pytorch-training:2.7.1-cpu-py311")
    project.matrix(f'[[matrix]]\nname = "a"\nimage = "{mislabelled}"\n[[matrix]]\nname = "b"\nimage = "{base}"')
    project.cli("run", exits=1)
    first, second = project.results.values()
    assert {deviation["kind"] for deviation in first["deviations"]} == {"python", "torch", "cuda"}
    assert (first["reason"]["code"], second["reason"]["code"]) == ("off-spec", "unusable-image")

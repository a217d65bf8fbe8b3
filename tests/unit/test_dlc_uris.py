import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlc_matrix.catalog.specs import find_released_images, load_spec
from dlc_matrix.catalog.uris import InvalidDlcError, parse_uri
from support.project import CHECKOUT

ECR = "763104351884.dkr.ecr.us-east-1.amazonaws.com"
TORCH_2_1 = "huggingface-pytorch-training:2.1.0-transformers4.36.0-gpu-py310-cu121-ubuntu20.04"
KEYS = ("account", "region", "repository", "framework", "framework_version", "transformers", "device", "python")
# This data is not part of the repository.
COLLECTED = CHECKOUT.parent / "shared/reference/dlc/uris.tsv"


@pytest.mark.skipif(not COLLECTED.exists(), reason="needs the collected URIs beside the checkout")
def test_each_collected_uri_is_parsed_correctly_or_rejected_as_irregular():
    with COLLECTED.open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) > 200
    for row in rows:
        try:
            uri = parse_uri(row["uri"])
        except InvalidDlcError:
            assert row["class"] == "irregular", row["uri"]
            continue
        keys = (*KEYS, "cuda", "os")
        assert {key: getattr(uri, key) or "" for key in keys} == {key: row[key] for key in keys}, row["uri"]


def test_spec_prints_what_the_uri_says_and_needs_no_matrix(project):
    said = json.loads(project.cli("spec", "--json", f"{ECR}/pytorch-training:2.1-gpu-py310").stdout)
    values = ("763104351884", "us-east-1", "pytorch-training", "pytorch", "2.1", None, "gpu", "3.10")
    assert said == {**dict(zip(KEYS, values, strict=True)), "cuda": None, "os": None}
    assert "accelerate       0.26.0" in project.cli("spec", TORCH_2_1).stdout
    unpinned = project.cli("spec", "pytorch-training:2.7.1-gpu-py312-cu128-ubuntu22.04-ec2").stdout
    assert "installs the versions above, and resolves all other packages as of today" in unpinned
    assert "inference image" in project.cli("spec", "pytorch-inference:2.1.0-gpu-py310").stdout
    assert "does not follow the DLC grammar" in project.cli("spec", "ubuntu:22.04", exits=2).stderr


@pytest.mark.parametrize(
    "text",
    [
        f"{ECR}/{TORCH_2_1}",
        f"727897471807.dkr.ecr.cn-north-1.amazonaws.com.cn/{TORCH_2_1}",
        f"localhost:5000/team/{TORCH_2_1}-v1.3",
        f"{TORCH_2_1}-v1.0-2024-01-10-00-30-44",
        f"{TORCH_2_1}@sha256:{'0' * 64}",
        "huggingface-pytorch-training:2.1-transformers4.36-gpu-py310",
    ],
)
def test_every_way_to_name_an_image_gives_the_same_spec(text):
    spec, plain = load_spec(text), load_spec(TORCH_2_1)
    assert (spec.name, spec.pins, spec.as_of, spec.catalogued) == (TORCH_2_1, plain.pins, plain.as_of, True)


def test_a_short_version_does_not_match_as_a_prefix_of_a_longer_one():
    assert not load_spec("huggingface-pytorch-training:1.1-transformers4.17-gpu-py38").catalogued


def test_a_glob_selects_released_images_under_its_registry():
    found = find_released_images(f"{ECR}/huggingface-pytorch-training:2.*")
    assert f"{ECR}/{TORCH_2_1}" in found
    assert {parse_uri(text).framework_version[0] for text in found} == {"2"}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("mxnet-training:1.9.0-gpu-py38-cu112-ubuntu20.04", "it is for mxnet"),
        ("pytorch-training-neuronx:2.1.2-neuronx-py310-sdk2.20.2-ubuntu20.04", "not a public one"),
        ("tensorflow-training:1.15.2-gpu-py27-cu100-ubuntu18.04", "Python 2.7"),
        (f"pytorch-training@sha256:{'0' * 64}", "has only a digest"),
        ("pytorch-training", "has no tag"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused_with_the_reason(text, reason):
    with pytest.raises(InvalidDlcError, match=reason):
        load_spec(text)


@given(st.integers(0, len(TORCH_2_1)), st.integers(0, 6), st.text("0123456789.-:@/pycu\u0663 \n", max_size=4))
def test_a_malformed_uri_gives_a_spec_or_an_error_message(start, length, junk):
    text = TORCH_2_1[:start] + junk + TORCH_2_1[start + length :]
    try:
        spec = load_spec(text)
    except InvalidDlcError:
        return
    assert spec.uri.package == "torch"
    assert isinstance(spec.installed, dict)

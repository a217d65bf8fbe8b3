"""The `dlc` and `image` axes, from the matrix to the lock."""

import pytest

from dlc_matrix.catalog.specs import build_dlc_environment
from dlc_matrix.catalog.tables import read_table
from dlc_matrix.errors import MatrixError
from dlc_matrix.locking.bases import choose_base
from dlc_matrix.locking.model import LockedCell, Target
from support.matrices import cells, expanded, only_cell

ECR = "763104351884.dkr.ecr.us-east-1.amazonaws.com"
TORCH_1_7 = "huggingface-pytorch-training:1.7.1-transformers4.6.1-gpu-py36-cu110-ubuntu18.04"
TORCH_2_1 = "huggingface-pytorch-training:2.1.0-transformers4.36.0-gpu-py310-cu121-ubuntu20.04"


def test_a_dlc_overrides_the_default_axes():
    [cell] = cells(f'[defaults]\npython = "3.12"\ntorch = "2.8.0"\n[[matrix]]\ndlc = "{ECR}/{TORCH_2_1}"')
    assert cell.id == TORCH_2_1.replace(":", "-")
    said = {"torch": "2.1.0", "cuda": "12.1", "python": "3.10", "os": "ubuntu20.04", "transformers": "4.36.0"}
    assert cell.axes.items() >= {**said, "accelerate": "0.26.0", "datasets": "2.18.0"}.items()
    assert (cell.as_of, cell.gpus, "peft" in cell.axes) == ("2024-10-09", "1", False)


def test_the_pins_of_a_dlc_constrain_the_packages_of_the_matrix():
    assert only_cell(f'dlc = "{TORCH_2_1}"\npackages = {{ peft = "latest" }}').packages["peft"].exact == "0.7.1"
    assert only_cell(f'dlc = "{TORCH_2_1}"\npackages = {{ peft = "0.9" }}').packages["peft"].specifier == "==0.9.*"


@pytest.mark.parametrize(("setting", "day"), [("2025-01-01", "2025-01-01"), ('"now"', None)])
def test_as_of_overrides_the_date_of_the_image(setting, day):
    assert only_cell(f'dlc = "{TORCH_2_1}"\nas-of = {setting}').as_of == day


def test_globs_select_exclude_and_override():
    found = cells("""
        [[matrix]]
        dlc = "huggingface-pytorch-training:2.[01].*"
        exclude = [{ dlc = "*:2.0.*" }]
        [[override]]
        when = { transformers = ">=4.36", python = "3.10" }
        workers = 2
    """)
    assert [(cell.axes["dlc"], cell.settings.workers) for cell in found] == [(TORCH_2_1, "2")]


def test_globs_select_the_plain_training_images():
    found = cells('[[matrix]]\ndlc = ["pytorch-training:2.*", "tensorflow-training:2.*"]')
    series = {(cell.framework, cell.packages[cell.framework].minor) for cell in found}
    assert series >= {("torch", "2.1"), ("torch", "2.5"), ("torch", "2.10"), ("tensorflow", "2.19")}
    assert not any("transformers" in cell.axes for cell in found)


def test_every_listed_tag_makes_a_cell():
    found = cells('[[matrix]]\ndlc = ["pytorch*", "tensorflow*"]')
    assert [cell.axes["dlc"] for cell in found] == [
        f"{row['repository']}:{row['tag']}" for row in read_table("dlc_tags")
    ]


@pytest.mark.parametrize(("glob", "count"), [("*", 28), ("*pytorch-training:2.*", 9), ("*-gpu-py310-*", 2)])
def test_a_glob_that_matches_hugging_face_images_selects_no_others(glob, count):
    found = cells(f'[[matrix]]\ndlc = "{glob}"')
    assert [cell.spec.uri.vendor for cell in found] == ["huggingface"] * count


def test_a_catalogued_tag_implies_only_what_the_tag_states():
    """A date, a pin or a completed tag would make existing locks stale."""
    cell = only_cell('dlc = "pytorch-training:2.6-gpu-py312"')
    assert (cell.axes["torch"], cell.cuda, cell.as_of, cell.spec.pins) == ("2.6", None, None, {})


def test_an_inference_image_is_rebuilt_without_the_training_settings():
    cell = only_cell('dlc = "pytorch-inference:2.6.*-gpu-*-sagemaker"')
    assert cell.axes.items() >= {"torch": "2.6.0", "cuda": "12.4", "python": "3.12", "os": "ubuntu22.04"}.items()
    variables = build_dlc_environment(cell.spec)
    assert variables["DLC_CONTAINER_TYPE"] == "inference"
    assert "SAGEMAKER_TRAINING_MODULE" not in variables
    assert "tensorflow" not in only_cell('image = "tensorflow-inference:2.19.0-cpu-py312-ubuntu22.04-sagemaker"').axes


def test_a_tag_newer_than_the_catalogue_is_parsed_from_its_text():
    plan = expanded(
        '[[matrix]]\ndlc = "huggingface-pytorch-training:3.1.0-transformers7.0.0-gpu-py315-cu141-ubuntu24.04"'
    )
    [cell] = plan.cells
    assert (cell.axes["torch"], cell.cuda, cell.python, cell.as_of) == ("3.1.0", "14.1", "3.15", None)
    assert "not among the released images" in plan.warnings[0]


@pytest.mark.parametrize(
    ("dlc", "base"),
    [
        (TORCH_1_7, "nvidia/cuda:11.0.3-cudnn8-devel-ubuntu18.04"),
        (TORCH_2_1, "nvidia/cuda:12.1.0-cudnn8-devel-ubuntu20.04"),
        ("pytorch-training:2.6.0-cpu-py312-ubuntu22.04-ec2", "ubuntu:22.04"),
    ],
)
def test_the_base_is_a_published_image_with_nvcc(dlc, base):
    cell = only_cell(f'dlc = "{dlc}"')
    assert choose_base(LockedCell(cell, Target("x86_64", "2.31", "3.10.1"), cell.axes["os"], cell.cuda, ())) == base


@pytest.mark.parametrize(
    ("image", "identity"),
    [
        ("nvcr.io/nvidia/pytorch:25.01-py3", "image-nvidia-pytorch-25.01-py3"),
        ("python:3.12", "image-python-3.12"),
        (f"localhost:5000/a@sha256:{'ab' * 32}", "image-a-abababababab"),
    ],
)
def test_an_images_id_leaves_out_its_registry(image, identity):
    assert only_cell(f'image = "{image}"').id == identity


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'dlc = "{TORCH_2_1}"\npython = "3.12"', ":3: python: dlc already sets this"),
        (f'dlc = "{TORCH_2_1}"\nimage = "a:1"', "already sets this"),
        ('image = "a:1"\nbase = "b:1"', "cannot be combined with base"),
        ('dlc = "hugginface-pytorch-training:2.*"', 'the nearest is "huggingface-pytorch-training:2'),
        ('dlc = "huggingface-pytorch-inference:2.1.0-transformers4.37.0-gpu-py310"', "its own model server"),
        ('python = 3.12\n[[override]]\nwhen = { python = 3.12 }\nimage = "a:1"', "an override cannot change this axis"),
    ],
)
def test_invalid_input_is_rejected(text, message):
    with pytest.raises(MatrixError, match=message):
        only_cell(text)


@pytest.fixture
def locking(project, index, only_this_index):
    """The Python patch version is already locked, so conda-forge is not contacted."""
    project.write("matrix.lock", 'format = 1\n[choices]\n"Python 3.6, x86_64, glibc 2.27" = "3.6.15"\n')
    index.add("torch", "1.6.0", "1.7.1", requires=["numpy"])
    index.add("torch", "1.7.1+cu110", at="whl/cu110", requires=["numpy"])
    index.add("numpy", "1.19.5", "2.0.0")
    index.add("transformers", "4.4.2", "4.6.1", "4.7.0", requires=["tqdm"])
    index.add("datasets", "1.5.0", "1.6.2", "1.8.0")
    index.add("tqdm", "4.60.0")
    index.add("tqdm", "4.99.0", day="2024-01-01")

    def lock(dlc, more="", exits=0):
        project.matrix(f'[[matrix]]\ndlc = "{dlc}"\nindexes = {{ pytorch = "{index.root}/whl" }}\n{more}')
        return project.cli("lock", exits=exits)

    return lock


def test_the_lock_has_the_dlcs_build_pins_and_date(project, locking):
    locking(TORCH_1_7)
    wanted = {"torch": "1.7.1+cu110 from pytorch/cu110", "datasets": "1.6.2", "tqdm": "4.60.0", "numpy": "1.19.5"}
    assert project.pins(TORCH_1_7.replace(":", "-")).items() >= wanted.items()


def test_a_version_that_contradicts_the_spec_needs_substitutes(locking):
    said = locking(TORCH_1_7, 'transformers = "4.7.0"', exits=1).stderr
    assert "has transformers==4.6.1, and matrix.toml:4 asks for 4.7.0" in said
    locking(TORCH_1_7, 'transformers = "4.7.0"\nsubstitutes = true')


def test_a_build_that_only_aws_made_needs_substitutes(locking):
    dlc = "huggingface-pytorch-training:1.6.0-transformers4.4.2-gpu-py36-cu110-ubuntu18.04"
    assert "only AWS's image has torch 1.6 for CUDA 11.0" in locking(dlc, exits=1).stderr
    assert "cuda: wanted 11.0, got 10.2" in locking(dlc, "substitutes = true").stderr


def test_an_index_without_upload_times_is_named_as_the_cause(index, locking):
    for file in index.pages["/simple/tqdm/"]:
        del file["upload-time"]
    assert "as-of needs upload times" in locking(TORCH_1_7, exits=3).stderr

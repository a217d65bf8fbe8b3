"""The advice for each registry. ECR's host names cannot be served locally, so its replies are given as text."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from dlc_matrix.engines.errors import RegistryError
from dlc_matrix.errors import HostError
from dlc_matrix.images.bases import make_pull_error
from dlc_matrix.images.publishing import ImagePublisher
from dlc_matrix.images.registry_errors import format_login_command
from dlc_matrix.util.concurrency import Cancellation

ECR = "123456789012.dkr.ecr.eu-west-1.amazonaws.com"
NO_REPOSITORY = "name unknown: The repository with name 'team/cells' does not exist in the registry with id '1234'"
NO_TAG = "manifest unknown: Requested image not found"
EXPIRED = "denied: Your authorization token has expired. Reauthenticate and try again."


@pytest.mark.parametrize(
    ("host", "region"),
    [
        (ECR, "eu-west-1"),
        ("123456789012.dkr.ecr-fips.us-gov-west-1.amazonaws.com", "us-gov-west-1"),
        ("123456789012.dkr-ecr.us-east-2.on.aws", "us-east-2"),
        ("123456789012.dkr-ecr-fips.us-east-2.on.aws", "us-east-2"),
        ("123456789012.dkr.ecr.cn-north-1.amazonaws.com.cn", "cn-north-1"),
    ],
)
def test_every_name_of_ecr_gets_its_own_login(host, region):
    expected = f"aws ecr get-login-password --region {region} | docker login -u AWS --password-stdin {host}"
    assert format_login_command(f"{host}/cells:1", "docker") == expected


@pytest.mark.parametrize(
    ("reference", "program", "ending"),
    [
        ("nvidia/cuda:12.8.1-base-ubuntu22.04", "docker", "docker login"),
        ("ubuntu:22.04", "docker", "docker login"),
        ("ubuntu:22.04", "podman", "podman login docker.io"),
        ("ghcr.io/team/cells", "docker", "docker login ghcr.io"),
        ("localhost/cells", "docker", "docker login localhost"),
        ("mirror:5000/cells:1", "docker", "docker login mirror:5000"),
        ("public.ecr.aws/team/cells", "docker", "us-east-1 | docker login -u AWS --password-stdin public.ecr.aws"),
    ],
)
def test_a_login_names_the_registry(reference, program, ending):
    assert format_login_command(reference, program).endswith(ending)


def make_engine(lookup_error, push_error=""):
    def fail(detail):
        raise RegistryError(detail)

    return SimpleNamespace(
        info=SimpleNamespace(command="docker", architecture="x86_64"),
        inspect_image=lambda reference: SimpleNamespace(id="sha256:0"),
        check_remote_image=lambda reference: fail(lookup_error),
        push=lambda *_: fail(push_error),
        tag_image=lambda *_: None,
        remove_image=lambda *_, **__: None,
    )


def publish(engine):
    cell = SimpleNamespace(settings=SimpleNamespace(registry=f"{ECR}/team/cells"))
    image = SimpleNamespace(locked=SimpleNamespace(cell=cell), tag="dlc-matrix:top", layers=("dlc-matrix:top",))
    logged = []
    ImagePublisher(engine, None, Cancellation()).publish(image, lambda title, _: nullcontext(logged.append(title)))
    return logged


@pytest.mark.parametrize(
    ("lookup_error", "push_error", "fix"),
    [
        (NO_REPOSITORY, NO_REPOSITORY, "aws ecr create-repository --region eu-west-1 --repository-name team/cells"),
        (NO_REPOSITORY, "EOF", "aws ecr create-repository"),
        (NO_TAG, EXPIRED, "an ECR login lasts 12 hours, so run `aws ecr get-login-password"),
        (NO_TAG, "no basic auth credentials", "log in with `aws ecr get-login-password"),
    ],
)
def test_a_failed_push_to_ecr_gets_the_fix_for_its_cause(lookup_error, push_error, fix):
    with pytest.raises(HostError, match=fix):
        publish(make_engine(lookup_error, push_error))


def test_a_layer_that_another_machine_pushed_first_is_not_an_error():
    refusal = "tag invalid: The image tag 'top' already exists and cannot be overwritten because the tag is immutable."
    assert publish(make_engine(NO_TAG, refusal)) == [f"{ECR}/team/cells:top-x86_64"]


def test_a_pull_from_a_missing_ecr_repository_is_a_wrong_name_and_not_a_missing_login():
    engine = make_engine("")
    assert make_pull_error(engine, f"{ECR}/cells:1", RegistryError(NO_REPOSITORY)).code == "no-such-base"
    assert "lasts 12 hours" in make_pull_error(engine, f"{ECR}/cells:1", RegistryError(EXPIRED)).message

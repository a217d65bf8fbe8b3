"""Forward passes that every cell should compute alike. The report names the first module that differs."""

import copy
import math
import random

import pytest
import torch

from kit import task, tiny

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROWS = task.examples(8, seed=3)


def with_fixed_weights(model):
    """Releases initialise weights in different ways, even from the same seed."""
    for name, parameter in model.named_parameters():
        generator = random.Random(name)
        centre = 1.0 if "norm" in name.lower() and name.endswith("weight") else 0.0
        values = [generator.gauss(centre, 0.1) for _ in range(parameter.numel())]
        parameter.data.copy_(torch.tensor(values).view_as(parameter))
    return model.to(DEVICE).eval()


@pytest.fixture(autouse=True)
def full_precision():
    """Some releases use TF32 by default, whose rounding is larger than the tolerance."""
    allowed = torch.backends.cuda.matmul.allow_tf32
    if allowed:
        torch.backends.cuda.matmul.allow_tf32 = False
    yield
    if allowed:
        torch.backends.cuda.matmul.allow_tf32 = True


def test_classifier(record_model, record_metric):
    model = with_fixed_weights(tiny.classifier())
    batch = tiny.batch(ROWS, DEVICE)
    with torch.no_grad(), record_model(model, "bert"):
        loss = model(**batch).loss.item()
    record_metric("forward_loss", loss)
    assert math.isfinite(loss)
    assert model(**batch).loss.item() == pytest.approx(loss, rel=1e-5)


def test_t5(record_model, record_metric):
    model = with_fixed_weights(tiny.t5())
    tokens = tiny.batch(ROWS, DEVICE)["input_ids"] % model.config.vocab_size
    with torch.no_grad(), record_model(model, "t5"):
        loss = model(input_ids=tokens, labels=tokens).loss.item()
    record_metric("forward_loss", loss)
    assert math.isfinite(loss)


def test_recording_does_not_change_training(record_model):
    def train(model):
        torch.manual_seed(0)
        model(**tiny.batch(ROWS, "cpu")).loss.backward()
        return [parameter.grad for parameter in model.parameters()], torch.get_rng_state()

    model = with_fixed_weights(tiny.classifier()).cpu()
    twin = copy.deepcopy(model)
    with record_model(model, "bert"):
        gradients, state = train(model)
    expected_gradients, expected_state = train(twin)
    assert all(map(torch.equal, gradients, expected_gradients))
    assert torch.equal(state, expected_state)

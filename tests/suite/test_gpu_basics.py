"""The GPU computes what the CPU does."""

import copy

import pytest
import task
import tiny
import torch


@pytest.fixture
def full_precision(monkeypatch):
    """Before torch 1.12, Ampere cards multiply in TF32 unless told not to."""
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", False)


def outputs_and_gradients(model, device):
    model = copy.deepcopy(model).to(device)
    output = model(**tiny.batch(task.examples(32, seed=3), device))
    output.loss.backward()
    assert output.logits.device.type == device
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return output.logits.detach().cpu(), gradients.cpu()


def relative_error(got, expected):
    return float((got - expected).norm() / expected.norm())


@pytest.mark.gpus(1)
@pytest.mark.usefixtures("full_precision")
def test_cuda_agrees_with_the_cpu(record_metric):
    model = tiny.classifier()
    cpu_logits, cpu_gradients = outputs_and_gradients(model, "cpu")
    gpu_logits, gpu_gradients = outputs_and_gradients(model, "cuda")
    record_metric("gradient_error", relative_error(gpu_gradients, cpu_gradients))

    assert relative_error(gpu_logits, cpu_logits) < 1e-3
    assert relative_error(gpu_gradients, cpu_gradients) < 1e-3

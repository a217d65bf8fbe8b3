"""What a wrong image breaks first: kernels, mixed precision, NCCL, and compiling an op."""

import copy
import shutil
import time

import pytest
import torch

from kit import compat, launch, ranks, task, tiny, zero
from kit.hardware import DEVICE, GPUS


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


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param("cuda", "fp16", marks=pytest.mark.gpus(1)),
        pytest.param("cpu", "bf16", marks=pytest.mark.requires(compat.AUTOCAST_ON_A_CPU)),
    ],
)
def test_mixed_precision_trains_as_fp32_does(device, dtype, record_metrics):
    ranks.peak_gpu_memory()  # from here on
    model = tiny.classifier().to(device)
    adam, scaler, losses, started = tiny.optimizer(model), compat.gradient_scaler(torch, device), [], time.monotonic()
    for rows in tiny.batches():
        adam.zero_grad()
        with compat.autocast(torch, device, ranks.DTYPES[dtype]):
            output = model(**tiny.batch(rows, device))
        scaler.scale(output.loss).backward()
        scaler.step(adam)
        scaler.update()
        losses.append(output.loss.item())
    spent = {"train_runtime": time.monotonic() - started, "peak_gpu_memory": ranks.peak_gpu_memory()}
    record_metrics({"loss": losses[-1], **spent}, "loss")

    assert output.logits.dtype == ranks.DTYPES[dtype]
    assert losses[-1] < losses[0] / 2
    assert losses == pytest.approx(tiny.plain_losses(device), abs=0.06)


@pytest.mark.parametrize(
    ("backend", "count"),
    [
        pytest.param("nccl", 1, marks=pytest.mark.gpus(1)),
        pytest.param("nccl", 2, marks=pytest.mark.gpus(2)),
        pytest.param("gloo", 2, marks=pytest.mark.slow),
    ],
)
def test_all_reduce(backend, count, tmp_path):
    result = launch.run_script("all_reduce.py", {"backend": backend}, tmp_path, ranks=count)
    assert result == {"backend": backend, "sums": [count * (count + 1) / 2]}


@zero.needs_deepspeed
@pytest.mark.slow
def test_deepspeeds_fused_adam_steps_as_torchs_does(record_metric):
    if GPUS and not shutil.which("nvcc"):
        pytest.fail('the cell has a GPU and DeepSpeed, but no nvcc to compile its ops; set toolkit = "devel"')
    from deepspeed.ops.adam import FusedAdam

    def stepped(kind):
        torch.manual_seed(0)
        weights = torch.randn(10007).to(DEVICE).requires_grad_()
        start, optimizer = weights.detach().clone(), kind([weights], lr=0.01, weight_decay=0.1)
        for _ in range(10):
            weights.grad = torch.randn(10007).to(DEVICE)
            optimizer.step()
        return weights.detach() - start

    error = relative_error(stepped(FusedAdam), stepped(torch.optim.AdamW))
    record_metric("step_error", error)
    assert error < 1e-3

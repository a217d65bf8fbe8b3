"""DeepSpeed's ZeRO stages, each against plain training."""

import pytest

from kit import launch, tiny, zero
from kit.hardware import DEVICE, with_ranks

STAGES = [0, 1, 2, 3]
# The most that a step's loss, which starts near 0.9, may differ from fp32's.
TOLERANCE = {"fp32": 2e-3, "fp16": 0.01, "bf16": 0.03}


def each_setup():
    for ranks in (1, 2):
        for dtype in TOLERANCE:
            marks = [with_ranks(ranks)]
            if (dtype, ranks) != ("fp32", 1):
                marks.append(pytest.mark.slow)
            yield pytest.param(dtype, ranks, marks=marks, id=f"{dtype}-{ranks}rank")


pytestmark = [
    zero.needs_deepspeed,
    pytest.mark.parametrize("stage", STAGES, ids="zero{}".format),
    pytest.mark.parametrize(("dtype", "ranks"), list(each_setup())),
]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    @launch.once
    def run(dtype, ranks):
        orders = {"stages": STAGES, "dtype": dtype}
        return launch.run_script("zero.py", orders, tmp_path_factory.mktemp("zero"), ranks=ranks)

    return run


@pytest.fixture
def run(launched, stage, dtype, ranks):
    zero.skip_unless_supported(stage, dtype, ranks)
    found = launched(dtype, ranks)[str(stage)]
    assert "error" not in found, f"{found['error'].strip().splitlines()[-1]}\n{found['error']}"
    return found


@pytest.fixture(scope="module")
def plain():
    return tiny.plain_losses(DEVICE)


def test_it_trains_as_plain_torch_does(run, plain, stage, dtype, ranks, record_metrics):
    losses = run["losses"]
    difference = max(abs(ours - theirs) for ours, theirs in zip(losses, plain))
    record_metrics({**run, "loss": losses[-1], "loss_difference": difference}, "loss", "loss_difference")

    assert (run["stages"], run["dtype"], run["world_size"], run["device"]) == ([stage, stage], dtype, ranks, DEVICE)
    assert losses[-1] < losses[0] / 2
    assert losses == pytest.approx(plain, abs=TOLERANCE[dtype])


def test_a_checkpoint_resumes(run, dtype):
    assert run["resumed_at"] == 20
    assert run["resumed_losses"] == pytest.approx(run["losses"][20:], abs=TOLERANCE[dtype] / 10)

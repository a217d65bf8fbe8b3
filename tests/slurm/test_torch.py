"""Two real torch cells, under Docker and through Slurm. Their images take some minutes and about 8 GB."""

import pytest

TESTS = """
import pytest, torch

def test_a_line_is_fitted(record_metric):
    torch.manual_seed(0)
    inputs = torch.randn(64, 1)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, 3 * inputs), 16, num_workers=2)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(8):
        for batch, wanted in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), wanted).backward()
            optimizer.step()
    record_metric("slope", model.weight.item())

def test_a_process_group_reduces(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    torch.distributed.all_reduce(total := torch.ones(1))
    assert total == 1

def test_a_name_that_is_new_in_1_12():
    assert torch.backends.mps

@pytest.mark.gpus(1)
def test_on_a_gpu():
    torch.ones(1).cuda()
"""


def test_the_outcomes_equal_those_under_docker(repo):
    def run(runtime):
        # These are the last releases whose wheels on PyPI do not bring gigabytes of NVIDIA's packages.
        repo.run('[[matrix]]\npython = "3.10"\ntorch = ["1.11.0", "1.12.1"]\ngpus = 0', runtime=runtime, exits=1)
        assert {result["runtime"] for result in repo.results.values()} == {runtime}
        fields = ("status", "reason", "tests", "versions", "deviations", "metrics")
        return [[repo.junit(cell).outcomes, *map(result.get, fields)] for cell, result in repo.results.items()]

    repo.write("test_it.py", TESTS)
    old, new = run("docker")
    assert list(old[0].values()) == ["passed", "passed", "failure", "skipped"]
    assert list(new[0].values()) == ["passed", "passed", "passed", "skipped"]
    assert new[-1][0]["value"] == pytest.approx(3, abs=0.3)
    assert run("slurm") == [old, new]
    assert run("apptainer") == [old, new]

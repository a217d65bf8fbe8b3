"""`record_model` in a real cell, with real torch. These tests run only where torch is installed."""

import importlib.util

import pytest

from dlc_matrix.analysis.model_outputs import find_first_difference

pytestmark = [pytest.mark.integration, pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")]

SOURCE = """
import copy, pickle, torch
from torch import nn

class Net(nn.Module):
    def __init__(self, change):
        super().__init__()
        torch.manual_seed(0)
        self.change, self.first, self.last = change, nn.Linear(64, 64), nn.Linear(64, 4)
        self.act = nn.GELU("tanh") if change == "activation" else nn.GELU()
        self.relu = nn.ReLU(inplace=True)
        self.last.bias.data += change == "weights"

    def forward(self, x):
        x = self.relu(self.act(self.first(x)))
        # A permutation keeps the mean and the norm.
        return {"out": self.last(x.flip(0) if self.change == "order" else x), "cache": None}

@pytest.mark.parametrize("change", ["none", "again", "activation", "order", "weights"])
def test_net(record_model, change):
    model = Net(change)
    with record_model(model):
        model(torch.linspace(-4, 4, 512).view(8, 64).sin() * 3)["out"].sum().backward()
        pickle.loads(pickle.dumps(copy.deepcopy(model)))(torch.ones(1, 64))
    assert not model._forward_hooks

def test_odd_values(record_model):
    model = nn.Identity()
    with record_model(model):
        for value in (
            torch.empty(2, device="meta"), torch.eye(2).to_sparse(), torch.ones(0), torch.ones(2, dtype=torch.cfloat),
            torch.tensor([float("nan"), float("inf"), 1e308], dtype=torch.double), torch.tensor(True), "text",
        ):
            assert model(value) is value

def test_many_calls(record_model):
    model = nn.Identity()
    with pytest.raises(KeyError), record_model(model):
        for _ in range(2001):
            model(None)
        raise KeyError
"""


@pytest.mark.parametrize("arguments", [(), ("-n1",)], ids=["plain", "xdist"])
def test_a_change_is_traced_to_its_module(cell, arguments):
    run = cell(SOURCE, *arguments)
    assert run.verdict == ("passed", "passed"), run.log
    recordings = {name: case.recordings[0] for name, case in run.cases.items()}

    def compare(change):
        found = find_first_difference("", recordings["test_net[none]"], recordings[f"test_net[{change}]"])
        return found and (found.module, found.origin)

    assert [call.module for call in recordings["test_net[none]"].calls] == ["first", "act", "relu", "last", ""]
    assert compare("again") is None
    assert compare("activation") == ("model.act", "module")
    assert compare("order") == ("model.last", "input")
    assert compare("weights") == ("model.last", "parameters")
    assert [len(call.outputs) for call in recordings["test_odd_values"].calls] == [0, 0, 1, 1, 1, 1, 0]
    assert (len(recordings["test_many_calls"].calls), recordings["test_many_calls"].truncated) == (2000, True)

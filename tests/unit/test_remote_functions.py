"""A function that was traced into a graph gives what the function gives, or is refused."""

import pytest
import torch
from torch import nn, tensor
from torch.nn import functional
from torch.testing import assert_close

import fedmq
from fedmq import OperationError

NODE = fedmq.VirtualNode("bob")
X = torch.randn(4, 6, 2, generator=torch.Generator().manual_seed(0))
OUTSIDE = tensor([1.0, 2.0])


def written(make):
    def function(x):
        whole = make()
        earlier_view = whole[:1]
        whole[0] = x.sum()
        return torch.cat([whole, earlier_view])

    return function


FUNCTIONS = [
    written(lambda: tensor([0.0, 0.0])),
    written(lambda: torch.zeros(2)),
    written(OUTSIDE.clone),
    written(lambda: OUTSIDE * 2),
    lambda x: x[tensor([True, False, True, True])] * int(OUTSIDE.sum()) + OUTSIDE.erfinv().isnan().sum(),
    lambda x: x.reshape(-1) + x.contiguous().view(-1),
    lambda x: x.mul_(2) + 1,
    lambda x: functional.one_hot(x.argmax(1), 6),
    lambda x: functional.pad(x, (1, 1), "replicate") * torch.linspace(0, 1, 4),
    lambda x: functional.interpolate(x[None, None], scale_factor=2, mode="trilinear"),
    lambda x: torch.cdist(x, x + 1),
    nn.Linear(2, 1),
    nn.GroupNorm(2, 6),
]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_function_gives_the_same_there_as_here(function, transposed):
    there = NODE.put(X.transpose(0, 2).contiguous()).transpose(0, 2) if transposed else NODE.put(X)
    here = X.clone()
    assert_close([NODE.put(function)(there).get(), there.get()], [function(here), here])


def test_a_module_runs_in_inference_mode():
    layer = nn.Linear(2, 3)
    with torch.inference_mode():
        assert_close(NODE.put(layer)(NODE.put(X)).get(), layer(X))


class Smoothed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        self.level = (self.level + x.mean()) / 2
        return x - self.level


def test_what_a_graph_would_get_wrong_is_refused():
    pointer = NODE.put(X)
    refused = {
        "assigns a new tensor to level": Smoothed(),
        "writes to a tensor from outside": lambda x: OUTSIDE[0].add_(x.sum()),
        "uses a pointer": lambda x: x + pointer,
        "may not branch": lambda x: x * written(lambda: tensor([0.0]))(x)[1].item(),
        "nor turn them into Python numbers": lambda x: x * torch.rand(()).item(),
    }
    for problem, function in refused.items():
        with pytest.raises(OperationError, match=problem):
            NODE.put(function)(pointer)
    assert OUTSIDE.tolist() == [1, 2]

"""A plan's variable is stored as a view of the model only while it is one."""

import pytest
import torch

from fedmq.node.training.plan_pickles import Pickles
from fedmq.node.training.torch_checkpoints import Checkpoint


def test_a_tensor_at_a_weights_former_address_keeps_its_own_values():
    weight = torch.zeros(3)
    pickles, other = Pickles([weight]), weight.detach()
    pickles.dumps(other)
    weight.data = torch.ones(3)
    other.fill_(7)
    value, view = pickles.loads(pickles.dumps([other, weight.detach()]))
    weight.add_(1)
    assert value.tolist() == [7, 7, 7] and view.tolist() == [2, 2, 2]


def test_an_empty_tensor_is_no_view_of_another():
    buffer = torch.empty(0)
    pickles = Pickles([buffer])
    content = pickles.dumps(torch.empty(0))
    buffer.data = torch.ones(2)
    assert pickles.loads(content).shape == (0,)


def test_a_view_of_a_layers_tensor_stays_one_when_the_layer_is_put_back():
    layer = torch.nn.Linear(1, 1)
    layer.register_buffer("ticks", torch.zeros(()), persistent=False)
    checkpoint, view = Checkpoint(layer), layer.ticks.detach()
    layer.ticks.add_(5)
    checkpoint.restore()
    layer.ticks.add_(1)
    assert view.item() == layer.ticks.item() == 1


@pytest.mark.parametrize("first", [torch.eye(2), torch.eye(2).to_sparse(), torch.ones(1).expand(2, 2)])
@pytest.mark.parametrize("change", [torch.Tensor.clone, torch.Tensor.double, torch.Tensor.neg])
def test_a_layers_tensor_of_any_kind_is_put_back(first, change):
    layer = torch.nn.Linear(1, 1)
    layer.mask = first.detach()
    checkpoint = Checkpoint(layer)
    layer.mask.data = change(layer.mask)
    checkpoint.restore()
    torch.testing.assert_close(layer.mask, first)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_layers_tensor_that_has_less_memory_than_values_is_put_back(device):
    layer = torch.nn.Linear(1, 1)
    layer.mask = torch.ones(1, device=device).expand(2, 2)
    checkpoint = Checkpoint(layer)
    layer.mask.fill_(3)
    checkpoint.restore()
    torch.testing.assert_close(layer.mask, torch.ones(2, 2, device=device))

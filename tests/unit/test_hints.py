import pytest
import torch
from torch.nn import functional

from fedmq.node.training import failures


@pytest.mark.parametrize(
    ("loss", "scores", "target", "cast"),
    [
        (functional.cross_entropy, torch.zeros(3, 2), torch.ones(3), "long"),
        (functional.binary_cross_entropy_with_logits, torch.zeros(3), torch.ones(3, dtype=torch.int64), "float"),
    ],
)
def test_a_target_of_the_wrong_type_is_told_the_cast_that_works(loss, scores, target, cast):
    error = pytest.raises(RuntimeError, loss, scores, target).value
    message = failures.of(error).message
    assert f"`target.{cast}()`" in message
    assert str(error) not in message
    assert loss(scores, getattr(target, cast)()) == pytest.approx(0.6931, abs=1e-4)

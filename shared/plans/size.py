"""How much a round of a plan sends, which its owners are told before they decide."""

from typing import TYPE_CHECKING, cast

from fedmq.shared.plans.plan import Plan

if TYPE_CHECKING:
    from fedmq.shared.plans.torch_plan import TorchPlan


def model_bytes(plan: Plan) -> int:
    """0 if it is not known. For scikit-learn it follows from the nodes' columns and classes."""
    if plan.framework != "torch":
        return 0
    from fedmq.shared.plans.torch_weights import build, partition

    torch_plan = cast("TorchPlan", plan)
    try:
        return sum(tensor.nbytes for tensor in partition(build(torch_plan, 0), torch_plan).shared.values())
    except Exception:  # A plan can be submitted where it cannot be built. A run builds it again, and reports why not.
        return 0

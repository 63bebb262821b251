"""What a node remembers of a run."""

from dataclasses import dataclass, field
from typing import Any

from fedmq.shared.serde.messages import Setup
from fedmq.shared.weights import Weights


@dataclass
class State:
    """`passes` and `position` say where its loader stands. `landmarks` are those of the split that it has trained on.

    `memory` has the plan's own variables, and `scaler` the scale of the loss in fp16. `fields` are the plan's, which a
    fork may change. It comes from this `dataset`, in rounds that were `private` or not. Those of 0.1.0 do not say.
    """

    plan: str
    optimizers: dict[str, dict[str, object]] = field(default_factory=dict)
    passes: int = 0
    position: int = 0
    local: Weights = field(default_factory=dict)
    variate: Weights = field(default_factory=dict)
    residual: Weights = field(default_factory=dict)
    landmarks: list[int] = field(default_factory=list)
    memory: dict[str, Any] = field(default_factory=dict)
    scaler: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] | None = None
    dataset: str | None = None
    private: bool | None = None

    def is_of_other_fields(self, setup: Setup) -> bool:
        return self.fields is not None and repr(self.fields) != repr(setup.fields)

"""The plan of a scikit-learn linear model."""

from typing import Any, ClassVar

from fedmq.shared.data.source import Source
from fedmq.shared.plans.capture.assembly import capture
from fedmq.shared.plans.plan import Plan


class SklearnPlan(Plan):
    """Define `model` and `data`."""

    framework: ClassVar[str] = "sklearn"

    def model(self) -> Any:
        """An unfitted `SGDClassifier` or `SGDRegressor`."""
        raise NotImplementedError

    def data(self, source: Source) -> tuple[Any, Any]:
        """`(X, y)`. Called once for the training rows, and once for the evaluation rows."""
        raise NotImplementedError

    def optimizer(self, model: Any) -> Any:
        """None for the estimator's own rate and penalty, or a `fedmq.optim.Optimizer` in their place."""
        return None

    def source(self) -> str:
        return capture(self)

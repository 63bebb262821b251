"""The plan of a scikit-learn linear model."""

from typing import TYPE_CHECKING, ClassVar

from fedmq.shared.data.source import Source
from fedmq.shared.plans.capture.assembly import capture
from fedmq.shared.plans.plan import Plan

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fedmq.shared.optim.pipeline import Optimizer
    from fedmq.shared.optim.sklearn_sgd import Estimator, Matrix


class SklearnPlan(Plan):
    """What the nodes run to train a scikit-learn linear model. Subclass it, and define `model` and `data`.

    Annotated class attributes are the plan's fields, and the keyword arguments of its constructor. A field that
    holds numbers, booleans, None or `Literal` choices may change without a new approval. Hooks may also read
    `self.round`, and `self.assets`, which has the path of each of the experiment's assets.

    Example:
        class Heart(fedmq.SklearnPlan):
            alpha: float = 1e-4

            def model(self):
                return SGDClassifier(loss="log_loss", alpha=self.alpha)

            def data(self, source):
                return source.arrays(target="disease")

        fedmq.Experiment(Heart(alpha=1e-3), cohort).run(rounds=10)
    """

    framework: ClassVar[str] = "sklearn"

    def model(self) -> "Estimator":
        """Return an unfitted `SGDClassifier` or `SGDRegressor`. Its features and classes are found from the data."""
        raise NotImplementedError

    def data(self, source: Source) -> "tuple[ArrayLike | Matrix, ArrayLike]":
        """Return `(X, y)` for the node's rows in `source`, usually with `source.arrays(target)`. X may be sparse.

        It is called once for the training rows and once for the evaluation rows, and `source.training` says which.
        With `dp`, it is called for each patient alone.
        """
        raise NotImplementedError

    def optimizer(self, model: "Estimator") -> "Optimizer | None":
        """Return a `fedmq.optim.Optimizer` to use in place of the estimator's own learning rate and penalty.

        The default, None, keeps the estimator's own. `model` is the estimator.
        """
        return None

    def source(self) -> str:
        return capture(self)

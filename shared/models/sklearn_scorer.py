"""The scores of a `SklearnPlan`'s estimator."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from scipy import sparse
from sklearn.base import is_classifier

from fedmq.shared.data.source import Source
from fedmq.shared.models import scorer
from fedmq.shared.models.description import Description
from fedmq.shared.models.new_rows import NewRows
from fedmq.shared.plans import sklearn_weights
from fedmq.shared.plans.sklearn_plan import SklearnPlan
from fedmq.shared.serde.tensors import Array
from fedmq.shared.weights import Weights


def read(path: Path) -> Weights:
    return load_file(path)


class SklearnScorer(scorer.Scorer):
    """A row's outputs are its margins, and then its probabilities if the estimator has any."""

    def __init__(self, plan: SklearnPlan, description: Description, weights: Weights) -> None:
        self.model = sklearn_weights.assemble(plan, description.setup.seed, description.labels, weights)
        self.precision = 1e-6

    def outputs(self, plan: SklearnPlan, source: Source, witness: scorer.Witness) -> Array:
        given, y = plan.data(source)
        X = sparse.csr_array(given, dtype=np.float64) if sparse.issparse(given) else np.asarray(given, np.float64)
        witness(np.ascontiguousarray(X.data if sparse.issparse(X) else X).tobytes())
        witness(repr(np.asarray(y).tolist()).encode())
        margins = np.asarray(X @ np.atleast_2d(self.model.coef_).T + self.model.intercept_)
        if not hasattr(self.model, "predict_proba"):
            return margins
        probabilities = np.full((len(margins), len(self.model.classes_)), np.nan)
        if (sound := np.isfinite(margins).all(axis=1)).any():
            probabilities[sound] = self.model.predict_proba(X[sound])
        return np.hstack([margins, probabilities])

    def targets(self, plan: SklearnPlan, source: Source) -> Array:
        return np.asarray(plan.data(source)[1])

    def columns(self, plan: SklearnPlan, outputs: Array, sample: NewRows) -> scorer.Columns:
        if not is_classifier(self.model):
            return self.values(plan, outputs, sample)
        classes = self.model.classes_
        margins, probabilities = np.hsplit(outputs, [len(self.model.coef_)])
        predicted = classes[margins.argmax(axis=1) if len(classes) > 2 else (margins[:, 0] > 0).astype(int)]
        if probabilities.size:
            return scorer.of_classes(probabilities, classes.tolist()) | {"prediction": predicted}
        names = [f"score_{label}" for label in classes[-margins.shape[1] :]]
        return {"prediction": predicted, **dict(zip(names, margins.T, strict=True))}

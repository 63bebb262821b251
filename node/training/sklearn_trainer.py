"""Training and measuring a `SklearnPlan`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import log_expit

from fedmq.node.training import declared
from fedmq.node.training.batches import Batch, Pass, RoundBatches, index_batches
from fedmq.node.training.trainer import Trainer, fingerprint
from fedmq.shared.algorithms import metrics
from fedmq.shared.algorithms.plan_step import Measured
from fedmq.shared.data import spelling
from fedmq.shared.data.reader import UNKNOWN_LABEL
from fedmq.shared.data.source import Source
from fedmq.shared.errors import DataError, OnError, PlanError, require
from fedmq.shared.optim import sklearn_sgd
from fedmq.shared.optim.model import Value
from fedmq.shared.optim.sklearn_sgd import Matrix
from fedmq.shared.optim.wrappers import BaseOptimizer, NativeSklearnOptimizer, build_optimizer
from fedmq.shared.plans import sklearn_weights
from fedmq.shared.plans.sklearn_plan import SklearnPlan
from fedmq.shared.privacy.dp import linear_clipping
from fedmq.shared.serde.messages import Labels, Setup, Train
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed
from fedmq.shared.weights import Weights


@dataclass(frozen=True)
class _Rows:
    X: Matrix
    y: Array

    def __len__(self) -> int:
        return len(self.y)


class SklearnTrainer(Trainer):
    def __init__(self, plan: SklearnPlan, setup: Setup) -> None:
        self._plan, self._batch_size = plan, setup.batch_size
        self._model = sklearn_weights.wrap(plan)
        self.has_classes = self._model.is_classifier

    def to_array(self, value: Value) -> Array:
        return np.asarray(value)

    def _arrays(self, source: Source) -> tuple[Matrix, Array]:
        pair = self._plan.data(source)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise PlanError(f"`data` must return (X, y), not {type(pair).__name__}.")
        X = sparse.csr_array(pair[0], dtype=np.float64) if sparse.issparse(pair[0]) else np.asarray(pair[0], np.float64)
        y = np.asarray(pair[1])
        if X.ndim != 2 or not y.size == len(y) == X.shape[0]:
            raise PlanError("`data` must return an X with two axes, and a y with one value for each of its rows.")
        return X, y

    def dataset(self, source: Source, labels: Labels | None) -> _Rows:
        X, y = self._arrays(source)
        y = np.array(y.ravel().tolist()) if y.dtype == object else y.ravel()
        if y.dtype.kind not in ("biufU" if self._model.is_classifier else "biuf"):
            raise DataError("The targets must all be numbers, or for a classifier all text, with none missing.")
        if not np.isfinite(X.data if sparse.issparse(X) else X).all() or (
            y.dtype.kind == "f" and not np.isfinite(y).all()
        ):
            raise DataError("X or y has missing or infinite values. Impute them, or drop those rows.")
        if y.dtype.kind == "U" and labels:
            own, codes = np.unique(y, return_inverse=True)
            y = np.array(spelling.like(own.tolist(), map(str, labels.classes)))[codes]
        return _Rows(X, y)

    def joined(self, datasets: Sequence[_Rows]) -> _Rows:
        if not (parts := [part for part in datasets if len(part)]):
            return _Rows(np.zeros((0, 0)), np.zeros(0))
        matrices = [part.X for part in parts]
        X = sparse.vstack(matrices, "csr") if any(map(sparse.issparse, matrices)) else np.concatenate(matrices)
        return _Rows(X, np.concatenate([part.y for part in parts]))

    def fingerprints(self, dataset: _Rows) -> Array:
        X = dataset.X if isinstance(dataset.X, np.ndarray) else dataset.X.toarray()
        targets = np.zeros(len(X)) if dataset.y.dtype.kind == "U" else dataset.y
        return np.array([fingerprint(row) for row in np.column_stack([X, targets])])

    def require_fitting(self, dataset: _Rows, own: Labels, agreed: Labels) -> None:
        if dataset.X.shape[1] != agreed.features:
            raise PlanError("With `dp`, `data` is called for each patient alone, and must give all the same features.")
        if self.has_classes:
            known = spelling.Places(own.classes)
            if not all(label in known for label in dataset.y.tolist()):
                raise DataError(f"y has a class other than {listed(own.classes)}. With `dp`, {declared.HOW}")
            if not (dataset.y[:, None] == np.array(agreed.classes)).any(axis=1).all():
                raise DataError(UNKNOWN_LABEL.format("y"))

    def features(self, dataset: _Rows) -> int:
        return dataset.X.shape[1]

    def outline(self, source: Source) -> tuple[int, list[spelling.Label]]:
        with np.errstate(all="ignore"):
            X, y = self._arrays(source)
        return X.shape[1], [label for label in y.ravel().tolist() if label is not None and label == label]

    def targets(self, dataset: _Rows) -> Array:
        return dataset.y

    def load(self, labels: Labels, shared: Weights, fixed: Weights, local: Weights) -> None:
        self._model = sklearn_weights.sized(self._plan, labels)
        self._account = sklearn_weights.assign(self._model, shared)
        self._shared = set(shared)

    def weights(self) -> tuple[Weights, Weights]:
        own = self._model.get_weights() | self._account.arrays()
        return {name: array for name, array in own.items() if name in self._shared}, {}

    def batches(self, dataset: _Rows, seed: int | None, skip: int = 0) -> Pass:
        self._check(dataset)
        estimator = self._model.model
        order = seed + int(estimator.random_state or 0) if seed is not None and estimator.shuffle else None
        for indices in index_batches(len(dataset), self._batch_size, order)[skip:]:
            yield Batch((dataset.X[indices], dataset.y[indices]), len(indices), indices)

    def optimizers(self) -> dict[str, BaseOptimizer]:
        if (own := self._plan.optimizer(self._model.model)) is not None:
            return {"": build_optimizer(self._model, own)}
        return {"": NativeSklearnOptimizer(self._model, account=self._account)}

    def training(self, optimizers: dict[str, BaseOptimizer]) -> AbstractContextManager[None]:
        return optimizers[""].optimizer_processing()

    def train(self, dataset: _Rows, batches: RoundBatches, optimizers: dict[str, BaseOptimizer]) -> tuple[float, int]:
        def step(group: list[Batch]) -> float:
            loss = self._model.train(*group[0].content)
            optimizers[""].step()
            return loss

        require(not batches.command.accumulate, "A scikit-learn plan cannot accumulate.")
        with np.errstate(all="ignore"):  # Divergence is reported by name, not as warnings.
            return batches.mean_loss(step), batches.steps

    def trainable(self) -> set[str]:
        return set(self._model.get_weights(trainable=True))

    def clipped_gradients(
        self, dataset: _Rows, rows: Array, patients: Array, clip: float, on_error: OnError, precision: str | None = None
    ) -> Weights:
        sums = {name: np.zeros_like(value) for name, value in self._model.get_weights(trainable=True).items()}
        if not len(rows):
            return sums
        X, intercept = dataset.X[rows], np.full((len(rows), 1), float("intercept_" in sums))
        with np.errstate(all="ignore"):
            _, slopes = sklearn_sgd.losses_and_slopes(self._model.model, X, dataset.y[rows])
            design = sparse.hstack([X, intercept], "csr") if sparse.issparse(X) else np.hstack([X, intercept])
            total = linear_clipping.clipped_sum(design, slopes, patients, clip)
        found = {"coef_": total[:, :-1], "intercept_": total[:, -1]}
        return {name: found[name].reshape(like.shape).copy() for name, like in sums.items()}

    def step_by(self, gradients: Weights, rows: int, optimizer: BaseOptimizer, command: Train) -> None:
        self._model.set_gradients(sklearn_sgd.with_l2(self._model.model, gradients))
        self._model.batch = sklearn_sgd.LastBatch(rows)
        optimizer.step()

    def gradients(self, dataset: _Rows) -> tuple[Weights, float]:
        self._check(dataset)
        with self.training(self.optimizers()):
            loss = self._model.train(dataset.X, dataset.y)
        return self._model.get_gradients(), loss

    def measure(self, dataset: _Rows, names: Sequence[str]) -> Measured:
        self._check(dataset)
        estimator = self._model.model
        scores, targets = sklearn_sgd.scores(estimator, dataset.X), dataset.y
        calibrated = estimator.loss == "log_loss"
        if metrics.among(names, metrics.Family.OVERLAP):
            raise PlanError("Dice measures a segmentation, and this model is linear.")
        if self._model.is_classifier:
            if misfit := metrics.among(names, metrics.Family.ERRORS):
                raise PlanError(f"{misfit[0]} measures a regression, and this model is a classifier.")
            targets = np.searchsorted(estimator.classes_, dataset.y)
            if scores.shape[1] > 1 and calibrated:
                scores = log_expit(scores)  # Their softmax is then the estimator's predict_proba.
        means = {}
        if "loss" in names:
            means["loss"] = self._model.train(dataset.X, dataset.y) * len(dataset), float(len(dataset))
        if not metrics.among(names, *metrics.OF_SCORES):
            return Measured(None, means)
        return Measured(metrics.Predictions(scores, targets, "logits" if calibrated else "margins"), means)

    def _check(self, dataset: _Rows) -> None:
        model = self._model.model
        if dataset.X.shape[1] != model.n_features_in_:
            raise DataError(f"X has {dataset.X.shape[1]} features here, and the model has {model.n_features_in_}.")
        if self._model.is_classifier and not np.isin(dataset.y, model.classes_).all():
            raise DataError(UNKNOWN_LABEL.format("y"))

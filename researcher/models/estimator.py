"""From an estimator that `cohort.fit` gave to the model that is measured, exported and delivered."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA

from fedmq.researcher.models.fitted_card import Training
from fedmq.shared.algorithms.affine import Affine
from fedmq.shared.algorithms.estimators import parts_of
from fedmq.shared.algorithms.factors import Factor
from fedmq.shared.algorithms.learned import Family
from fedmq.shared.data.schema import NodeDataset
from fedmq.shared.errors import ConfigError

_ORIGIN = "fedmq_origin_"


def sign(estimator: Any, target: str | None, features: Sequence[str], training: Training) -> None:
    """Note on it where it comes from, in plain values, so that it still loads without fedmq."""
    stored = vars(training) | {"datasets": [one.stored() for one in training.datasets]}
    origin = {"target": target, "features": list(features), "training": stored}
    setattr(parts_of(estimator)[1], _ORIGIN, origin | {"model": _as_affine(estimator, target, features).as_json()})


def restored(estimator: Any) -> tuple[Affine, Training]:
    origin = getattr(estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator, _ORIGIN, None)
    if not origin:
        raise ConfigError("This is no estimator that `cohort.fit` has given. Fit it there first.")
    model = _as_affine(estimator, origin["target"], origin["features"])
    if model.as_json() != origin["model"]:
        raise ConfigError("This estimator has been changed or fitted again, since `cohort.fit` gave it.")
    training = Training(**origin["training"])
    return model, replace(training, datasets=list(map(NodeDataset.restored, origin["training"]["datasets"])))


def _as_affine(whole: Any, target: str | None, features: Sequence[str]) -> Affine:
    scaler, estimator = parts_of(whole)
    family: Family
    if type(estimator) is KMeans:  # The nearest centre has the largest of these.
        family, middle = "clusters", estimator.cluster_centers_.mean(axis=0)
        slopes = estimator.cluster_centers_ - middle
        intercepts = -(slopes**2).sum(axis=1) / 2
    elif type(estimator) is PCA:
        spreads = np.sqrt(estimator.explained_variance_).clip(np.finfo(float).eps)[:, None] if estimator.whiten else 1
        family, middle, slopes = "components", estimator.mean_, estimator.components_ / spreads
        intercepts = np.zeros(len(slopes))
    else:
        middle, slopes, intercepts = np.zeros(len(features)), np.atleast_2d(estimator.coef_), estimator.intercept_
        family = "gaussian" if not hasattr(estimator, "classes_") else "multinomial" if len(slopes) > 1 else "binomial"
    offsets = scaler.mean_ if scaler and scaler.with_mean else 0
    divisors = scaler.scale_ if scaler and scaler.with_std else 1
    classes = estimator.classes_.tolist() if hasattr(estimator, "classes_") else None
    return Affine(
        family=family,
        outcome=Factor(name := target or features[0], name, levels=classes),
        features=list(features),
        centres=(offsets + middle * divisors).tolist(),
        coefficients=(slopes / divisors).tolist(),
        intercepts=np.broadcast_to(intercepts, len(slopes)).tolist(),
    )

"""An estimator with its preprocessing, made of scikit-learn's own parts, so that its file loads without fedmq."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from fedmq.researcher.models import made_up
from fedmq.researcher.models.trained import Trained
from fedmq.shared.data.recipe import Recipe, dummy_name
from fedmq.shared.data.spelling import Label, Spelled
from fedmq.shared.data.table import DATE, TEXT, Table
from fedmq.shared.errors import ConfigError
from fedmq.shared.models import scorer
from fedmq.shared.models.description import Description
from fedmq.shared.models.new_rows import NewRows
from fedmq.shared.models.new_source import NewSource
from fedmq.shared.models.sklearn_scorer import SklearnScorer
from fedmq.shared.plans.plan import copied
from fedmq.shared.serde.tensors import Array

_USE_EXPORT = (
    "which a saved estimator would lack. `experiment.export(directory)` writes a model that takes raw rows. For the "
    "estimator alone, use `joblib.dump(experiment.model(), path)`."
)


def for_raw_rows(trained: Trained) -> Any:
    """A Pipeline, or without a preprocessor the estimator itself. Either knows the names of its columns."""
    description = made_up.as_prepared(trained.description)
    recipe, plan = description.recipe, trained.run.plan
    reader = made_up.reader(frame := made_up.rows(description, wild=True), description)
    try:
        features = _columns_in(copied(plan).data(NewSource(reader))[0], reader.table)  # type: ignore[attr-defined]
    except Exception:
        features = None
    has_arrays = any(reader.table.columns[name].values.ndim > 1 for name in features or ())
    if features is None or (has_arrays and description.setup.recipe):
        raise ConfigError(f"The plan's `data` computes features of its own, {_USE_EXPORT}")
    inputs = list(dict.fromkeys(recipe.origin(name) for name in features))
    derived = Spelled({change.name: change for change in trained.description.derivations})
    if own := [name for name in inputs if name in derived]:
        raise ConfigError(f"The cohort derives the feature {own[0]!r}, {_USE_EXPORT}")
    estimator = _in_outcomes_units(trained, description, reader.rows)
    if description.setup.recipe:
        ordered = [column.name for column in description.setup.columns if column.name in inputs]
        return Pipeline([*_fitted_steps(recipe, frame[ordered], features).steps, ("model", estimator)])
    if not has_arrays and len(inputs) == len(features):
        estimator.feature_names_in_ = np.array(features, object)
    return estimator


def _columns_in(given: Any, table: Table) -> list[str] | None:
    """The column that each of X's is a copy of. None if any is something else."""

    def key(values: Array) -> bytes:
        return (values.astype(np.float32) + 0).tobytes()  # Adding makes -0 a 0.

    numeric = {name: series.values for name, series in table.columns.items() if series.type not in (TEXT, DATE)}
    names = {key(part): name for name, values in numeric.items() for part in values.reshape(len(values), -1).T}
    keys = list(map(key, np.asarray(given.toarray() if sparse.issparse(given) else given, np.float64).T))
    return [names[one] for one in keys] if all(one in names for one in keys) else None


def _in_outcomes_units(trained: Trained, description: Description, rows: NewRows) -> Any:
    """A regression that was trained on a standardised outcome takes that scale back."""
    plan: Any = trained.run.plan
    own = SklearnScorer(plan, description, trained.weights)
    if not is_classifier(estimator := own.model):
        mean, deviation = scorer.scale_of(own.outcomes(plan, rows, 1)[0], description)
        estimator.coef_, estimator.intercept_ = estimator.coef_ * deviation, estimator.intercept_ * deviation + mean
    return estimator


def _fitted_steps(recipe: Recipe, frame: pd.DataFrame, features: Sequence[str]) -> Pipeline:
    """Each is fitted on rows that give it the recipe's own figures."""
    fill, scale, categories = Spelled(recipe.fill), Spelled(recipe.scale), Spelled(recipe.categories)
    parts, made = [], list[object]()
    for number, name in enumerate(frame):
        labels = sorted(categories.get(name, ()))
        is_text = any(isinstance(label, str) for label in labels)
        steps = [_typed(object if is_text else np.float64), *([_imputer(fill[name])] if name in fill else [])]
        if name in categories:
            gap = "" if is_text else -1e30  # It has no indicator of its own.
            steps += [] if name in fill else [_imputer(gap)]
            steps.append(OneHotEncoder(categories=[[gap, *labels]], sparse_output=False))
            made += [None, *(dummy_name(categories.own(name), label) for label in labels)]
        else:
            steps += [StandardScaler()] if name in scale else []
            made.append(name)
        parts.append((f"column{number}", make_pipeline(*steps), [name]))
    places = Spelled({name: place for place, name in enumerate(made)})
    chosen = ColumnTransformer([("features", "passthrough", [places[name] for name in features])])
    fitted = Pipeline([("preprocess", ColumnTransformer(parts, sparse_threshold=0)), ("select", chosen)]).fit(frame)
    for _, steps, [name] in fitted["preprocess"].transformers_:
        if name in scale:
            mean, deviation = np.array(scale[name])[:, None]
            steps[-1].mean_, steps[-1].scale_, steps[-1].var_ = mean, deviation, deviation**2
    return fitted


def _typed(dtype: type) -> FunctionTransformer:
    """Whole numbers, booleans and a column with only gaps all come in types that the next step would refuse."""
    return FunctionTransformer(np.asarray, kw_args={"dtype": dtype}, feature_names_out="one-to-one")


def _imputer(value: Label) -> SimpleImputer:
    return SimpleImputer(missing_values=pd.NA, strategy="constant", fill_value=value, keep_empty_features=True)

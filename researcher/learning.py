"""The models that a cohort fits without a plan: boosted trees, and scikit-learn's estimators.

As with statistics, each method imports what it needs.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypeVar

from fedmq.researcher.client.client import Client
from fedmq.researcher.client.totals import Totals
from fedmq.researcher.statistics import Secrecy, Statistics, recorded
from fedmq.shared.algorithms.step import Nodes
from fedmq.shared.data.schema import Names, Schema, names
from fedmq.shared.data.spelling import Label, name_key
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.text import listed
from fedmq.shared.versions import versions

if TYPE_CHECKING:
    from fedmq.researcher.models.fitted import BoostedTrees, FittedModel
    from fedmq.researcher.models.fitted_card import Training

_Estimator = TypeVar("_Estimator")


class Learning(Statistics):
    client: Client

    @abstractmethod
    def summing(
        self, secure: Secrecy = None, timeout: float | None = None, columns: Sequence[Any] | None = None
    ) -> Totals: ...

    @recorded
    def boost(
        self,
        target: str,
        features: Names | None = None,
        trees: int = 100,
        depth: int = 4,
        rate: float = 0.1,
        bins: int = 64,
        min_leaf: int = 20,
        objective: str | None = None,
        *,
        weights: str | None = None,
        categorical: Names = (),
        holdout: float = 0.0,
        patience: int = 10,
        l2: float = 1.0,
        positive: Label | None = None,
        secure: Secrecy = None,
        timeout: float | None = None,
    ) -> "BoostedTrees":
        """Gradient-boosted trees, the same however the rows are dealt. They need a secure sum, and the use "boost".

            model = cohort.boost("died", ["age", "sex", "pressure"], trees=500, holdout=0.2)
            print(model.importances, model.evaluate("auc", on=test))

        The `objective` is "binary", "multiclass", "regression" or "poisson", and follows from the target where that is
        plain. The default `features` are all other columns but the identifier, and they may have missing values. Text
        is categorical, and so are the numbers named in `categorical`.
        With a `holdout`, growth stops after `patience` rounds without a lower loss there, and the best round is kept.
        If the script is killed, running it again goes on from the last finished tree.
        """
        from fedmq.researcher.models.fitted import BoostedTrees, Connection
        from fedmq.shared.algorithms.boost import boost
        from fedmq.shared.algorithms.tree_options import Options

        options = Options(
            target=target,
            features=_features(self.summing().schema, features, target, weights),
            trees=trees,
            depth=depth,
            rate=rate,
            bins=bins,
            min_leaf=min_leaf,
            objective=objective,
            weights=weights,
            categorical=names(categorical),
            holdout=holdout,
            patience=patience,
            l2=l2,
            positive=positive,
        )
        options.require_fitting(nodes := self.summing(secure, timeout, [*options.features, *options.needs]))
        with nodes.resumable(repr(options)) as resumable:
            boosted = boost(resumable, options)
        settings = {name: value for name, value in asdict(options).items() if name not in ("target", "features")}
        training = self._training("Boosted trees", settings, nodes, boosted.rows, boosted.dropped)
        return BoostedTrees(boosted, training, Connection(self.client, nodes))

    @recorded
    def fit(
        self,
        estimator: _Estimator,
        target: str | None = None,
        features: Names | None = None,
        *,
        dropna: bool = False,
        secure: Secrecy = None,
        timeout: float | None = None,
    ) -> _Estimator:
        """A fitted copy of a scikit-learn estimator, which equals one that was fitted on the pooled rows.

            model = cohort.fit(LogisticRegression(C=0.1, class_weight="balanced"), "died", ["age", "pressure"])
            model.predict_proba(new_patients)

        It is a LogisticRegression, LinearRegression, Ridge, Lasso, ElasticNet, PCA or KMeans, alone or in a Pipeline
        after a StandardScaler. The `features` are numbers, and by default all columns but the target and the
        identifier. With `dropna`, rows that lack a value are left out. A parameter that cannot be honoured is refused.
        """
        from fedmq.researcher.models.estimator import sign
        from fedmq.shared.algorithms import estimators, own_rows

        schema = self.summing().schema
        columns = _features(schema, features, target)
        if texts := [name for name in columns if not schema.is_numeric(name)]:
            raise DataError(
                f"scikit-learn takes numbers, and {listed(map(repr, texts))} is text or a date. Name the `features` "
                "without it, or derive indicators, as in `cohort.derive(male=\"sex = 'M'\")`."
            )
        names = [dataset.node for dataset in schema.datasets]
        if replaced := own_rows.replaced(columns, schema.datasets[0].preparation, names):
            raise DataError(
                f"`derive` has replaced {listed(map(repr, replaced))}, and a scikit-learn estimator would take raw "
                "values for derived ones. Derive the feature under a new name."
            )
        nodes = self.summing(secure, timeout, [*columns, target])
        fitted = estimators.fit(nodes, estimator, target, columns, dropna)
        scaler, proper = estimators.parts_of(fitted.estimator)
        settings = {name: repr(value) for name, value in proper.get_params().items()}
        settings |= {"scaler": repr(scaler)} if scaler else {}
        training = self._training(type(proper).__name__, settings, nodes, fitted.rows, fitted.dropped)
        sign(fitted.estimator, target, columns, training)
        return fitted.estimator

    def model(self, estimator: object) -> "FittedModel":
        """An estimator from `fit`, with `evaluate`, `export` and `deliver`, as boosted trees have them.

            model = cohort.model(cohort.fit(LogisticRegression(), "died", ["age", "pressure"]))
            print(model.evaluate("auc", on=test))
            model.deliver("mortality")

        Unless it is given another, it is measured on this cohort.
        """
        from fedmq.researcher.models.estimator import restored
        from fedmq.researcher.models.fitted import Connection, FittedModel
        from fedmq.shared.algorithms import validation

        learned, training = restored(estimator)
        nodes = self.summing(columns=validation.columns(learned))
        return FittedModel(learned, training, Connection(self.client, nodes))

    def _training(self, method: str, settings: dict[str, Any], nodes: Nodes, rows: int, dropped: int) -> "Training":
        from fedmq.researcher.models.fitted_card import Training

        return Training(
            method=method,
            settings=settings,
            datasets=nodes.schema.datasets,
            rows=rows,
            dropped=dropped,
            researcher=self.client.home.name,
            secure=nodes.is_secure,
            versions=versions(),
        )


def _features(schema: Schema, given: Names | None, *others: str | None) -> list[str]:
    """By default, all columns but the `others` and the identifier."""
    if isinstance(others[0], list | tuple):
        raise ConfigError("A model has one target. Give a list of columns as `features=`.")
    schema.require(*(taken := [name for name in others if name is not None]))
    keys = set(map(name_key, taken))
    every = [column.name for column in schema.common_columns() if name_key(column.name) not in keys]
    schema.require(*(features := every if given is None else names(given)))
    if both := [name for name in features if name_key(name) == name_key(others[0])]:
        raise ConfigError(f"{listed(both)} cannot be both the target and a feature.")
    if not features:
        raise ConfigError("A model needs at least one feature.")
    return features

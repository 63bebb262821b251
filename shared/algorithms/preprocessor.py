"""Standardising, one-hot encoding and imputing alike on every node, and at home."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from fedmq.shared.algorithms import describe
from fedmq.shared.algorithms.categories import categories
from fedmq.shared.algorithms.step import Nodes, Summable
from fedmq.shared.data.recipe import Recipe
from fedmq.shared.data.schema import Names, names
from fedmq.shared.data.spelling import Label, Places, Spelled, plain
from fedmq.shared.errors import ConfigError, DataError, PolicyError
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed


class Preprocessor:
    """Standardises, one-hot encodes and imputes columns, with figures from the whole cohort.

    `one_hot` replaces a column by one for each category, named COLUMN_LABEL. A plan names those as its features.

    `impute` is "mean", for every numeric column, or a dict from a column to a value or to "mean". Means and deviations
    are those of the values that are present, as scikit-learn's StandardScaler has them. Give it to an `Experiment`,
    which fits it on the training rows, or fit it yourself:

        preprocess = fedmq.Preprocessor(standardize=["age"], one_hot=["arm"], impute="mean").fit(cohort)
        preprocess.transform(new_patients)
    """

    def __init__(
        self,
        standardize: Names = (),
        one_hot: Names = (),
        impute: str | Mapping[str, Label] | None = None,
    ) -> None:
        self.standardize, self.one_hot = names(standardize), names(one_hot)
        if both := set(self.standardize) & set(self.one_hot):
            raise ConfigError(f"{listed(both)} cannot be both standardised and one-hot encoded.")
        impute = impute.to_dict() if isinstance(impute, pd.Series) else impute
        if not (isinstance(impute, Mapping | None) or (isinstance(impute, str) and impute == "mean")):
            raise ConfigError(
                f'impute must be "mean", or a dict from a column to a value or to "mean", not {impute!r}.'
            )
        plainly = isinstance(impute, Mapping) and {name: np.asarray(value).item() for name, value in impute.items()}
        self.impute: Any = plainly or impute or None
        self._recipe: Recipe | None = None
        self._order: list[str] = []

    def __repr__(self) -> str:
        state = "" if self._recipe else ", not fitted"
        return f"<Preprocessor(standardize={self.standardize}, one_hot={self.one_hot}, impute={self.impute!r}){state}>"

    def fit(self, cohort: Summable, secure: bool | None = None) -> Self:
        """Work out the means, deviations and categories of the cohort. `secure` is as for the cohort's statistics."""
        if not isinstance(cohort, Summable):
            raise ConfigError(f"A Preprocessor is fitted on a cohort, not on a {type(cohort).__name__}.")
        self.__setstate__(fitted_state(self, cohort.summing(secure)))
        return self

    def transform(self, frame: pd.DataFrame) -> pd.DataFrame:
        """`frame` as the nodes would prepare it, with the columns in their order. An unseen category is all zeros."""
        if not self._recipe:
            raise ConfigError("This Preprocessor is not fitted. Call `fit(cohort)`, or use `experiment.preprocess`.")
        if not isinstance(frame, pd.DataFrame):
            raise ConfigError(f"`transform` takes a DataFrame, with its columns' names, not a {type(frame).__name__}.")
        given = Spelled({plain(str(name)): frame[name] for name in frame})
        if absent := [name for name in (*self._recipe.scale, *self._recipe.categories) if name not in given]:
            raise DataError(f"The table has no column {listed(map(repr, absent))}.")
        known = {given.own(name): name for name in self._order if name in given}
        ordered = known | {name: name for name in given if name not in known}
        self._recipe.require_no_clash(ordered.values())
        columns: dict[str, Array] = {}
        for own, name in ordered.items():
            columns |= self._recipe.apply(name, _plain_values(given[own]))
        return pd.DataFrame(columns, frame.index)

    def __getstate__(self) -> dict[str, Any]:
        """As a run stores it, in JSON."""
        arguments = {"standardize": self.standardize, "one_hot": self.one_hot, "impute": self.impute}
        return arguments | {"fitted": self._recipe and self._recipe.stored(), "order": self._order}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.standardize, self.one_hot, self.impute = state["standardize"], state["one_hot"], state["impute"]
        self._recipe, self._order = state["fitted"] and Recipe(**state["fitted"]), list(state["order"])


def restored(state: Mapping[str, Any]) -> Preprocessor:
    preprocessor = Preprocessor()
    preprocessor.__setstate__(state)
    return preprocessor


def fitted_state(asked: Preprocessor, nodes: Nodes) -> dict[str, Any]:
    order = list(nodes.schema.datasets[0].columns)
    return asked.__getstate__() | {"fitted": _fitted(asked, nodes).stored(), "order": order}


def _fitted(asked: Preprocessor, nodes: Nodes) -> Recipe:
    fill = _to_fill(asked, nodes)
    numeric = list(dict.fromkeys([*asked.standardize, *(name for name, value in fill.items() if value == "mean")]))
    scale = {}
    if numeric:
        found = describe.summaries(nodes, numeric)
        if asked.impute == "mean":  # Such a column may well have no gaps. If it has, they stay, and a node says so.
            unasked = set(numeric) - set(found) - set(asked.standardize)
            numeric = [name for name in numeric if name not in unasked]
            fill = {name: value for name, value in fill.items() if name not in unasked}
        describe.require_released(numeric, found, "Leave it out of the Preprocessor")
        if empty := [name for name, summary in found.items() if not summary.count]:
            raise DataError(f"No node has a value in {listed(empty)}.")
        fill = {name: found[name].mean if value == "mean" else value for name, value in fill.items()}
        for name in asked.standardize:
            mean, deviation = found[name].mean, (found[name].squares / found[name].count) ** 0.5
            scale[name] = [mean, deviation if deviation > 1e-14 * abs(mean) else 1.0]
    recipe = Recipe(fill, dict(scale), dict(_categories(asked.one_hot, fill, nodes)))
    for dataset in nodes.schema.datasets:
        recipe.require_no_clash(dataset.columns)
    return recipe


def _to_fill(asked: Preprocessor, nodes: Nodes) -> dict[str, Label]:
    given = dict.fromkeys(nodes.schema.numeric_columns(), "mean") if asked.impute == "mean" else asked.impute or {}
    nodes.schema.require(*given, *asked.one_hot)
    encoded = Spelled(dict.fromkeys(asked.one_hot))
    fill = {name: value for name, value in given.items() if value != "mean" or name not in encoded}
    labelled = [name for name, value in fill.items() if isinstance(value, str) and value != "mean"]
    if wrong := [name for name in labelled if name not in encoded]:
        raise ConfigError(f'{listed(wrong)} can be imputed with a number or "mean", and with a label only in one_hot.')
    return fill


def _categories(columns: list[str], fill: Mapping[str, Label], nodes: Nodes) -> dict[str, list[Label]]:
    found = categories(nodes, columns)
    if found.keeping_back > 1:
        raise PolicyError(
            f"In {listed(map(repr, columns))}, several nodes have a category with fewer patients than their min_cell. "
            "Together they may have enough, which only pooled counts in a secure sum could show. Leave the rare "
            "categories out with `where`, or the column out of one_hot."
        )
    for name, labels in found.levels.items():
        if name in fill and fill[name] not in Places(labels):
            labels.append(fill[name])
    return found.levels


def _plain_values(column: pd.Series) -> Array:
    column = column.infer_objects() if column.notna().any() else column.astype(np.float64)
    if column.dtype.kind in "biufM":
        return (
            column.to_numpy(np.float64, na_value=np.nan)
            if column.hasnans and column.dtype.kind != "M"
            else column.to_numpy()
        )
    return column.astype(object).where(column.notna(), None).to_numpy()

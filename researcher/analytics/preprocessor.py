"""Standardising, one-hot encoding and imputing alike on every node, and at home."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from fedmq.researcher.analytics.pool import Pool, names
from fedmq.researcher.cohort import Cohort
from fedmq.shared.data.recipe import Recipe
from fedmq.shared.data.spelling import Spelled, plain
from fedmq.shared.errors import ConfigError, DataError
from fedmq.shared.text import listed


class Preprocessor:
    """`impute` is "mean", for every numeric column, or a dict from a column to a value or to "mean".

    Means and deviations are those of the values that are present, as scikit-learn's StandardScaler has them.
    """

    def __init__(
        self,
        standardize: str | Sequence[str] = (),
        one_hot: str | Sequence[str] = (),
        impute: str | Mapping[str, Any] | None = None,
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

    def fit(self, cohort: Cohort, secure: Any = False) -> Self:
        if not isinstance(cohort, Cohort):
            raise ConfigError(f"A Preprocessor is fitted on a cohort, not on a {type(cohort).__name__}.")
        return self._fit(cohort._pool(secure))

    def transform(self, frame: pd.DataFrame) -> pd.DataFrame:
        """With the columns in the order in which the nodes have them. An unseen category is all zeros."""
        if not self._recipe:
            raise ConfigError("This Preprocessor is not fitted. Call `fit(cohort)`, or use `experiment.preprocess`.")
        if not isinstance(frame, pd.DataFrame):
            raise ConfigError(f"`transform` takes a DataFrame, with its columns' names, not a {type(frame).__name__}.")
        given = Spelled({plain(str(name)): frame[name] for name in frame})
        if absent := [name for name in (*self._recipe.scale, *self._recipe.categories) if name not in given]:
            raise DataError(f"The table has no column {listed(map(repr, absent))}.")
        known = {given.own(name): name for name in self._order if name in given}
        columns: dict[str, Any] = {}
        for own, name in (known | {name: name for name in given if name not in known}).items():
            columns |= self._recipe.apply(name, _plain_values(given[own]))
        return pd.DataFrame(columns, frame.index)

    @property
    def _needs_rows(self) -> bool:
        means = self.impute == "mean" or "mean" in (self.impute or {}).values()
        return bool(self.standardize or self.one_hot or means)

    def _fit(self, pool: Pool) -> Self:
        asked = dict.fromkeys(pool.numeric_columns(), "mean") if self.impute == "mean" else dict(self.impute or {})
        for name in (*asked, *self.one_hot):
            pool.types(name)
        encoded = Spelled(dict.fromkeys(self.one_hot))
        fill = {name: value for name, value in asked.items() if value != "mean" or name not in encoded}
        if wrong := [
            name for name, value in fill.items() if isinstance(value, str) and value != "mean" and name not in encoded
        ]:
            raise ConfigError(
                f'{listed(wrong)} can be imputed with a number or "mean", and with a label only in one_hot.'
            )
        numeric = list(dict.fromkeys([*self.standardize, *(name for name, value in fill.items() if value == "mean")]))
        moments = pool.moments(numeric) if numeric else np.zeros((4, 0))
        count, _, mean, squares = (dict(zip(numeric, part.tolist(), strict=True)) for part in moments)
        if empty := [name for name in numeric if not count[name]]:
            raise DataError(f"No node has a value in {listed(empty)}.")
        deviations = {name: (squares[name] / count[name]) ** 0.5 for name in self.standardize}
        categories = pool.categories(self.one_hot)
        for name in categories.keys() & fill.keys():
            categories[name] += [fill[name]] * (fill[name] not in Spelled(dict.fromkeys(categories[name])))
        self._recipe = Recipe(
            {name: mean[name] if value == "mean" else value for name, value in fill.items()},
            {name: [mean[name], d if d > 1e-14 * abs(mean[name]) else 1.0] for name, d in deviations.items()},
            dict(categories),
        )
        self._order = list(pool.entries[0].columns)
        return self

    def _state(self) -> dict[str, Any]:
        arguments = {"standardize": self.standardize, "one_hot": self.one_hot, "impute": self.impute}
        return arguments | {"fitted": self._recipe and vars(self._recipe), "order": self._order}

    @classmethod
    def _restore(cls, state: Mapping[str, Any]) -> Self:
        restored = cls(state["standardize"], state["one_hot"], state["impute"])
        restored._recipe, restored._order = state["fitted"] and Recipe(**state["fitted"]), list(state["order"])
        return restored


def _plain_values(column: pd.Series) -> Any:
    column = column.infer_objects() if column.notna().any() else column.astype(np.float64)
    if column.dtype.kind in "biufM":
        return (
            column.to_numpy(np.float64, na_value=np.nan)
            if column.hasnans and column.dtype.kind != "M"
            else column.to_numpy()
        )
    return column.astype(object).where(column.notna(), None).to_numpy()

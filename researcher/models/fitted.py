"""The researcher's handle on boosted trees or a fitted estimator: predict, measure, export and deliver."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedmq.researcher.client.client import Client
from fedmq.researcher.models import delivery, fitted_card, inputs
from fedmq.shared import files
from fedmq.shared.algorithms import own_rows, plots, predictions, validation, xgboost_json
from fedmq.shared.algorithms.affine import Affine
from fedmq.shared.algorithms.boost import Boosted
from fedmq.shared.algorithms.evaluation import Evaluation
from fedmq.shared.algorithms.forest import Forest
from fedmq.shared.algorithms.step import Nodes, Summable
from fedmq.shared.algorithms.tree_options import OBJECTIVES
from fedmq.shared.data.schema import Names, NodeDataset, Schema
from fedmq.shared.data.spelling import Label, Spelled
from fedmq.shared.errors import ConfigError
from fedmq.shared.models import writing
from fedmq.shared.models.built_in_model import as_weights
from fedmq.shared.models.description import Description
from fedmq.shared.serde.messages import Labels, Setup
from fedmq.shared.text import Tabular, counted, inert, listed
from fedmq.shared.trust.home import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FEATURES_SHOWN = 20


@dataclass(frozen=True)
class Connection:
    """To the `nodes` of the cohort on which a model is measured unless another is given."""

    client: Client
    nodes: Nodes


class FittedModel(Tabular):
    """Boosted trees, or an estimator from `cohort.model`. It prints as a table of its features."""

    def __init__(self, learned: Forest | Affine, training: fitted_card.Training, connection: Connection) -> None:
        self.learned, self._training, self.preparation = learned, training, training.datasets[0].preparation
        self._connection: Connection | None = connection
        self._evaluations: list[tuple[str, Evaluation]] = []

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not connected to the nodes."""
        return vars(self) | {"_connection": None}

    @property
    def rows(self) -> int:
        """The rows that it was fitted on, with any that were held out."""
        return self._training.rows

    @property
    def dropped(self) -> int:
        """The rows that were left out, for lack of a value."""
        return self._training.dropped

    @property
    def classes(self) -> list[Label]:
        """The labels of a classifier's target. Of two, the second is the event."""
        return list(self.learned.classes)

    @property
    def categories(self) -> Mapping[str, list[Label]]:
        """The labels of each categorical feature of trees, in the order of their codes in the saved model."""
        features = self.learned.features if isinstance(self.learned, Forest) else ()
        return {one.column: list(one.labels) for one in features if one.labels is not None}

    def predict(self, frame: pd.DataFrame) -> pd.Series | pd.DataFrame:
        """For each row of your own: the probability of the event, or a mean. For several classes, a column for each.

        `frame` has the columns as the datasets have them, and the cohort's `derive` is applied to it. For an
        expression by node, it also has a column named node.
        """
        nodes = [dataset.node for dataset in self._training.datasets]
        frame = own_rows.with_derived(frame, self.learned.columns, self.preparation, nodes)
        self.learned.require_known(rows := predictions.rows_of(frame, self.learned.columns))
        values = self.learned.response(self.learned.linear(rows))
        if values.ndim == 1:
            return pd.Series(values, frame.index)
        return pd.DataFrame(values, frame.index, list(map(inert, self.classes)) or None)

    def evaluate(
        self,
        *metrics: str | Sequence[str],
        on: Summable | None = None,
        positive: Label | None = None,
        secure: bool | None = None,
        timeout: float | None = None,
    ) -> Evaluation:
        """Measure the model on the cohort `on`, or else on its own. The figures go into the model's card.

        The metrics are those of `Experiment.evaluate`. The default is auc and brier, accuracy and auc, or mse.
        """
        own = self._connection.nodes if self._connection else None
        nodes = validation.nodes_for(self.learned, self.preparation, own, on, secure, timeout)
        result = validation.evaluate(nodes, self.learned, metrics, positive)
        nodes.note(f"evaluate({listed(result.overall)}) of {self._outline}", result)
        where = self._training.describe(nodes.schema.datasets)
        self._evaluations.append((where, result))
        return result

    def export(self, directory: PathLike, *, intended_use: str = "") -> None:
        """Write a folder that scores raw rows where fedmq is not installed, with a model card. Evaluate first."""
        description = self._description()
        card = fitted_card.text(self.learned, self._training, description, self._evaluations, intended_use)
        writing.export(Path(directory).expanduser(), description, as_weights(self.learned), {}, card)

    def deliver(
        self,
        name: str,
        to: "Sequence[NodeDataset] | Names | None" = None,
        *,
        intended_use: str = "",
        timeout: float = 10,
    ) -> dict[str, str]:
        """Offer the model to its cohort's nodes, or `to` others, whose owners can then score their own patients.

        It gives each node's status: "delivered", or "offline" if it has not answered within `timeout` seconds, and gets
        the model later. There is no code to approve.
        """
        if not self._connection:
            raise ConfigError("This copy of the model is not connected to the nodes. Deliver the one that was fitted.")
        description, weights = self._description(), as_weights(self.learned)
        card = fitted_card.text(self.learned, self._training, description, self._evaluations, intended_use)
        nodes = delivery.recipients(client := self._connection.client, to, self._training.datasets)
        offer = delivery.Offer(name, description, card, weights, self._training.datasets)
        return delivery.deliver(client, delivery.of_built_in(client, offer, nodes), timeout)

    def _description(self) -> Description:
        datasets = self._training.datasets
        columns = Schema(datasets).common_columns()
        names = Spelled({column.name: column for column in columns})
        features = tuple(map(names.own, self.learned.columns))
        known = {name: tuple(labels) for name, labels in self.categories.items()}
        setup = Setup("", "built-in", {}, columns=columns, labels=Labels(known, tuple(self.classes)))
        description = Description(setup, 0, inputs.of_cohort(datasets, features))
        inputs.require_reproducible(description)
        return description

    @property
    def _outline(self) -> str:
        digest = hashlib.sha256(self.learned.as_json().encode()).hexdigest()[:8]
        return f"{self._training.method} {digest}, on {listed(self.learned.columns, 50)} ({self.rows:,} rows)"

    def _table(self) -> list[list[str]]:
        return [["feature"], *([name] for name in self.learned.columns[:_FEATURES_SHOWN])]

    def _remarks(self) -> list[str]:
        return [f"{self._training.method}, on {self.rows:,} rows; {self.dropped:,} with a missing value are left out."]


class BoostedTrees(FittedModel):
    """The result of `cohort.boost`. It prints as a table of its most important features.

    `trees` is the number of rounds that it keeps. With a holdout, `losses` has the held-out rows' mean loss after each
    round that was grown: the log loss, the squared error, or the Poisson deviance.
    """

    def __init__(self, boosted: Boosted, training: fitted_card.Training, connection: Connection) -> None:
        super().__init__(boosted.forest, training, connection)
        self._boosted, self.objective = boosted, OBJECTIVES[boosted.forest.family][0]
        self.trees, self.losses = len(boosted.grown) // boosted.forest.outputs, list(boosted.losses)

    @property
    def importances(self) -> pd.Series:
        """Each feature's share of the gain of all splits, in the order of the features."""
        gains = np.zeros(len(self.learned.columns))
        for grown in self._boosted.grown:
            np.add.at(gains, [feature for _, feature, _ in grown.splits], grown.gains)
        return pd.Series(gains / (gains.sum() or 1), list(map(inert, self.learned.columns)), name="importance")

    def save(self, path: PathLike) -> None:
        """Write the trees as JSON that XGBoost loads: `xgboost.Booster(model_file="trees.json")`."""
        if (file := Path(path).expanduser()).is_dir() or file.suffix.lower() != ".json":
            raise ConfigError(f"XGBoost knows the format by the name, so give a file that ends in .json, not {file}.")
        file.parent.mkdir(parents=True, exist_ok=True)
        files.write(file, json.dumps(xgboost_json.document(self._boosted), ensure_ascii=False))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The importances of the leading features, on `ax` or in a new figure."""
        return plots.bars(self.importances.nlargest(_FEATURES_SHOWN), "share of the gain", ax)

    def _table(self) -> list[list[str]]:
        leading = self.importances.nlargest(_FEATURES_SHOWN)
        return [["feature", "importance"], *([name, f"{share:.3f}"] for name, share in leading.items())]

    def _remarks(self) -> list[str]:
        target = self.learned.outcome.name
        remarks = [
            f"{counted(self.trees, 'round')} of trees for {target} ({self.objective}), on {self.rows:,} rows; "
            f"{self.dropped:,} without a target or a weight are left out."
        ]
        if self.learned.family == "binomial":
            remarks.append(f"The event is {target} = {self.classes[1]}.")
        if self.losses:
            remarks.append(
                f"Of {len(self.losses):,} rounds, that one had the least held-out loss, {min(self.losses):.4g}."
            )
        if rare := [one.column for one in self._boosted.forest.features if one.has_rare]:
            remarks.append(f"In {listed(rare)}, a label with fewer patients than min_cell counts as missing.")
        return remarks

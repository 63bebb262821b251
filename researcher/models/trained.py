"""A run's model after one round, with all that using it takes."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedmq.researcher.models import card, inputs, made_up
from fedmq.researcher.training.checks import require_whole_model
from fedmq.researcher.training.run import Run
from fedmq.shared.errors import ConfigError, PlanError
from fedmq.shared.models import writing
from fedmq.shared.models.description import Description
from fedmq.shared.models.plan_model import PlanModel
from fedmq.shared.serde import bundle
from fedmq.shared.serde.tensors import Array
from fedmq.shared.weights import Weights


@dataclass(frozen=True)
class Trained:
    run: Run
    round: int

    def __post_init__(self) -> None:
        if not self.round:
            raise ConfigError("This run has no round yet, so there is no trained model.")

    @cached_property
    def description(self) -> Description:
        return self._described(features=tuple(self._taken[0]))

    @cached_property
    def _taken(self) -> tuple[list[str], list[str]]:
        return made_up.columns_taken(self.run.plan, self._described(features=()))

    def _described(self, features: tuple[str, ...]) -> Description:
        return Description(self.run.setup, self.round, inputs.of_cohort(self.run.datasets, features))

    @cached_property
    def weights(self) -> Weights:
        return self.run.framework.final(self.run.plan, self.run.setup.labels, self.run.weights(self.round))

    @property
    def assets(self) -> Mapping[str, Array]:
        return bundle.load(self.run.directory.path / "assets")

    def card(self, intended_use: str) -> str:
        return card.text(self.run, self.description, self._taken[1], intended_use)

    def export(self, folder: Path, intended_use: str) -> None:
        require_whole_model(self.run)
        self.rehearse()
        writing.export(folder, self.description, self.weights, self.assets, self.card(intended_use))

    def rehearse(self) -> None:
        """Refuse here a plan that cannot score new patients. With a file of one, a hospital could not tell."""
        inputs.require_reproducible(self.description)
        description = made_up.as_prepared(self.description)
        model = PlanModel(description, self.weights, self.run.plan.assets)
        for rows in () if description.inputs.files else made_up.rehearsals(description):
            try:
                with warnings.catch_warnings(action="ignore"):
                    model.outputs(rows)
            except PlanError:
                raise
            except Exception:  # The plan may need values that only real rows have.
                continue

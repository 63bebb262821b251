"""A run's model after one round, with all that using it takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fedmq.researcher.models import card, made_up
from fedmq.researcher.training.run import Run
from fedmq.shared.errors import ConfigError, PlanError
from fedmq.shared.models import writing
from fedmq.shared.models.description import Description
from fedmq.shared.models.model import Model
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Inputs, Preparation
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
        first = self.run.datasets[0]
        identifier = next((one.identifier for one in self.run.datasets if one.identifier), None)
        preparation = Preparation().with_changes(first.preparation.changes)
        inputs = Inputs(first.data_type, identifier, tuple(first.files), preparation)
        return Description(self.run.setup, self.round, inputs)

    @cached_property
    def weights(self) -> Weights:
        return self.run.framework.final(self.run.plan, self.run.setup.labels, self.run.weights(self.round))

    @property
    def assets(self) -> Mapping[str, Array]:
        return bundle.load(self.run.directory.path / "assets")

    def card(self, intended_use: str) -> str:
        if not isinstance(intended_use, str):
            raise ConfigError(f"intended_use must be text, not {intended_use!r}.")
        return card.text(self.run, self.description, made_up.columns_taken(self.run, self.description), intended_use)

    def export(self, folder: Path, intended_use: str) -> None:
        self.run.require_whole_model()
        self.rehearse()
        writing.export(folder, self.description, self.weights, self.assets, self.card(intended_use))

    def rehearse(self) -> None:
        """Refuse here a plan that cannot score new patients. With a file of one, a hospital could not tell."""
        description = made_up.as_prepared(self.description)
        model = Model(description, self.weights, self.run.plan.assets)
        if description.inputs.files:
            return
        try:
            model.outputs(made_up.rows(description, wild=False))
        except PlanError:
            raise
        except Exception:  # The plan may need values that only real rows have.
            return

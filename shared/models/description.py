"""All that a model needs beside its weights, as the model.json of its folder has it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from fedmq.shared.data.recipe import Recipe
from fedmq.shared.serde.messages import Asset, Column, Derive, Inputs, Labels, Predict, Preparation, Setup


@dataclass(frozen=True)
class Description:
    """`site` is the node that it is used at, which matters where a column is derived by site."""

    setup: Setup
    round: int
    inputs: Inputs
    site: str = ""

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(**self.setup.recipe or {})

    @property
    def labels(self) -> Labels:
        return self.setup.labels or Labels()

    @property
    def derivations(self) -> list[Derive | Predict]:
        """Without the criteria, since every new patient gets a score."""
        return [change for change in self.inputs.preparation.changes if isinstance(change, Derive | Predict)]

    def stored(self) -> dict[str, object]:
        """In JSON, without the plan's text."""
        setup, inputs = self.setup, self.inputs
        return {
            "framework": setup.framework,
            "fields": setup.fields,
            "round": self.round,
            "seed": setup.seed,
            "batch_size": setup.batch_size,
            "site": self.site,
            "data_type": inputs.data_type,
            "identifier": inputs.identifier,
            "columns": list(map(dataclasses.asdict, setup.columns)),
            "files": inputs.files,
            "cohort": inputs.preparation.stored(),
            "preprocessing": setup.recipe,
            "labels": dataclasses.asdict(self.labels),
            "assets": list(map(dataclasses.asdict, setup.assets)),
        }

    @classmethod
    def restored(cls, stored: Mapping[str, Any], source: str) -> Self:
        labels = stored["labels"]
        categories = {name: tuple(values) for name, values in labels["categories"].items()}
        setup = Setup(
            source,
            stored["framework"],
            stored["fields"],
            seed=stored["seed"],
            batch_size=stored["batch_size"],
            columns=tuple(Column(**column | {"shape": tuple(column["shape"])}) for column in stored["columns"]),
            labels=Labels(categories, tuple(labels["classes"]), labels["features"]),
            assets=tuple(Asset(**asset) for asset in stored["assets"]),
            recipe=stored["preprocessing"],
        )
        preparation = Preparation.restored(stored["cohort"])
        inputs = Inputs(stored["data_type"], stored["identifier"], tuple(stored["files"]), preparation)
        return cls(setup, stored["round"], inputs, stored["site"])

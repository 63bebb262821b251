"""All that a model needs beside its weights, as the model.json of its folder has it."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from fedmq.shared.data.recipe import Recipe
from fedmq.shared.data.spelling import Label, Spelled
from fedmq.shared.data.table import TEXT
from fedmq.shared.serde.messages import Asset, Column, Derivation, Inputs, Labels, Preparation, Setup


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

    @cached_property
    def categories(self) -> Spelled[Sequence[Label]]:
        """Of each text target, and of each column that is one-hot encoded."""
        return Spelled({**self.labels.categories, **self.recipe.categories})

    @cached_property
    def schema(self) -> Sequence[Column]:
        """The columns that the plan had in training."""
        identifier = self.inputs.identifier
        return [*self.setup.columns, *([Column(identifier, TEXT)] if identifier else [])]

    @property
    def is_by_site(self) -> bool:
        return self.inputs.preparation.by_site

    @property
    def derivations(self) -> list[Derivation]:
        """Without the criteria, since every new patient gets a score."""
        return [change for change in self.inputs.preparation.changes if isinstance(change, Derivation)]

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
            "features": inputs.features,
            "files": inputs.files,
            "orientation": inputs.orientation,
            "sites": inputs.sites,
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
        inputs = Inputs(
            data_type=stored["data_type"],
            identifier=stored["identifier"],
            features=tuple(stored["features"]),
            files=tuple(stored["files"]),
            orientation=stored["orientation"],
            preparation=Preparation.restored(stored["cohort"]),
            sites=tuple(stored["sites"]),
        )
        return cls(setup, stored["round"], inputs, stored["site"])

"""What a run is, as its directory's run.json says."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from fedmq.shared.data.schema import NodeDataset, criterion
from fedmq.shared.serde.messages import Column


@dataclass(frozen=True)
class Definition:
    """What makes two experiments the same one, in the form that JSON gives back.

    `plan` and `weights` are hashes, and `assets` has the size and the hash of each file.
    """

    plan: str
    fields: Mapping[str, object]
    settings: Mapping[str, Any]
    weights: str | None
    assets: Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Manifest:
    """It is `complete` once the plan and the assets are stored beside it.

    `trainable` and `fixed` are known from round 0 on: the weights that a gradient moves, and whether any are sent only
    once. `preprocess` is the one that the run has fitted. A run with an `other_split` was begun by a release that held
    out other rows.
    """

    id: str
    experiment: Definition
    cohort: Sequence[NodeDataset] = ()
    complete: bool = False
    columns: Sequence[Column] = ()
    home: str = ""
    researcher: str = ""
    simulated: bool = False
    versions: Mapping[str, str] = field(default_factory=dict)
    trainable: Sequence[str] = ()
    fixed: bool = False
    preprocess: Mapping[str, Any] | None = None
    other_split: bool = False

    def stored(self) -> dict[str, object]:
        return vars(self) | {
            "experiment": vars(self.experiment),
            "cohort": list(map(stored_dataset, self.cohort)),
            "columns": list(map(dataclasses.astuple, self.columns)),
        }

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        typed = {
            "experiment": Definition(**stored["experiment"]),
            "cohort": tuple(map(_restored_dataset, stored["cohort"])),
            "columns": tuple(Column(*column) for column in stored.get("columns", ())),
        }
        return cls(**{**stored, **typed})


def stored_dataset(dataset: NodeDataset) -> dict[str, object]:
    fields = {one.name: getattr(dataset, one.name) for one in dataclasses.fields(dataset)}
    return json.loads(json.dumps(fields | {"where": list(map(dataclasses.astuple, dataset.where))}))


def _restored_dataset(stored: Mapping[str, Any]) -> NodeDataset:
    return NodeDataset(**{**stored, "where": tuple(criterion(*one) for one in stored["where"])})

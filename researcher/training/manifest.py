"""What a run is, as its directory's run.json says."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from fedmq.broker import topology
from fedmq.researcher.client.client import Client
from fedmq.researcher.training.lineage import Ancestor, Lineage, Restart
from fedmq.shared.data.schema import NodeDataset
from fedmq.shared.serde.messages import Column

UNKNOWN_REVISION = 0  # in the place of an accepted one: the next that is seen counts as the run's own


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
    out other rows. `accepted` has the revision of each dataset that the run was told to go on with after a change.
    The nodes keep their state for the researcher's `login`, under the run's `id` or the name of one of its `restarts`.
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
    login: str = ""
    accepted: Mapping[str, int] = field(default_factory=dict)
    lineage: Lineage = ()
    left: Mapping[str, str] = field(default_factory=dict)
    restarts: Sequence[Restart] = ()

    @property
    def names(self) -> list[str]:
        """All that the nodes know the run by. The last is the one that it has now."""
        return [self.id, *(restart.name for restart in self.restarts)]

    @property
    def datasets(self) -> dict[str, str]:
        """Each node's, also of those that have `left` the cohort."""
        return {**self.left, **{one.node: one.dataset for one in self.cohort}}

    def is_of(self, client: Client) -> bool:
        own = self.owned_by(client)
        return self.login == own.login if self.login else self.researcher in ("", own.researcher)

    def owned_by(self, client: Client) -> Self:
        return dataclasses.replace(
            self,
            home=str(client.home.path),
            researcher=client.home.name,
            login=topology.login(client.membership.card),
            simulated=client.owners.simulated,
        )

    def stored(self) -> dict[str, object]:
        return vars(self) | {
            "experiment": vars(self.experiment),
            "cohort": [dataset.stored() for dataset in self.cohort],
            "columns": list(map(dataclasses.astuple, self.columns)),
            "lineage": list(map(vars, self.lineage)),
        }

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        typed = {
            "experiment": Definition(**stored["experiment"]),
            "cohort": tuple(map(NodeDataset.restored, stored["cohort"])),
            "columns": tuple(Column(*column[:3], *map(tuple, column[3:])) for column in stored.get("columns", ())),
            "lineage": tuple(Ancestor(**one | {"restarts": _restarts(one)}) for one in stored.get("lineage", ())),
            "restarts": _restarts(stored),
        }
        return cls(**{**stored, **typed})


def _restarts(stored: Mapping[str, Any]) -> tuple[Restart, ...]:
    return tuple(Restart(*one) for one in stored.get("restarts", ()))

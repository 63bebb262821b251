"""Who opened each dataset, to whom and for what. `policy.toml` says what is open, and this only says who did it."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from fedmq.node.state.database import Database
from fedmq.shared.serde.messages import EVERYONE

BY_HAND = "an edit of policy.toml"


class Openings:
    def __init__(self, database: Database) -> None:
        self._database = database

    def note(self, dataset: str, access: Mapping[str, Sequence[str]], by: str) -> None:
        """What was open before stays with whoever opened it."""
        before = self._database.execute("SELECT researcher, use, person FROM openings WHERE dataset = ?", dataset)
        persons = {(researcher, use): person for researcher, use, person in before}
        self._database.execute("DELETE FROM openings WHERE dataset = ?", dataset)
        for pair in set(itertools.product(access.get("researchers", ()), access.get("allow", ()))):
            self._database.execute("INSERT INTO openings VALUES (?, ?, ?, ?)", dataset, *pair, persons.get(pair, by))

    def by_use(self, dataset: str, researcher: str) -> dict[str, str]:
        """Who opened each use to the researcher of this name."""
        query = "SELECT use, person FROM openings WHERE dataset = ? AND researcher IN (?, ?) ORDER BY researcher = ?"
        persons = dict(map(tuple, self._database.execute(query, dataset, researcher, EVERYONE, researcher)))
        return {"evaluate": persons["train"], **persons} if "train" in persons else persons

    def persons(self, datasets: Iterable[str], researcher: str, use: str | None = None) -> str:
        """For the audit log: who opened these datasets to the researcher of this name, for this use or for any."""
        found: set[str] = set()
        for dataset in datasets:
            opened = self.by_use(dataset, researcher)
            found |= {person for one, person in opened.items() if use in (None, one)} or {BY_HAND}
        return ", ".join(sorted(found))

"""The selections of rows that each researcher has had an answer about.

They are stored as criteria and not as rows, so they hold no data, and still apply after a dataset's update.
"""

from fedmq.node.state.database import Database
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Selection

History = tuple[tuple[bytes, bool], ...]  # each encoded selection, and whether it was ever answered in the clear


class Answered:
    def __init__(self, database: Database) -> None:
        self._database = database

    def history(self, researcher: str, dataset: str) -> History:
        query = "SELECT selection, clear FROM selections WHERE (researcher, dataset) = (?, ?) ORDER BY rowid"
        return tuple(
            (row["selection"], bool(row["clear"])) for row in self._database.execute(query, researcher, dataset)
        )

    def add(self, researcher: str, dataset: str, selection: Selection, clear: bool) -> None:
        self._database.execute(
            "INSERT INTO selections VALUES (?, ?, ?, ?) "
            "ON CONFLICT (researcher, dataset, selection) DO UPDATE SET clear = 1 WHERE excluded.clear > clear",
            *(researcher, dataset, codec.encode(selection), clear),
        )

"""The selections of rows that each researcher has had an answer about.

They are stored as criteria and not as rows, so they hold no data, and still apply after a dataset's update.
"""

from fedmq.node.state.database import Database
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Selection

# Each encoded selection, with how it was asked. Only one in the CLEAR has passed this node's own comparison.
History = tuple[tuple[bytes, str], ...]
CLEAR, IN_A_SECURE_SUM, IN_A_STUDY = "", "(a secure sum)", "(a study)"


class Answered:
    def __init__(self, database: Database) -> None:
        self._database = database

    def history(self, researcher: str, dataset: str) -> History:
        query = "SELECT selection, pooled_over FROM selections WHERE (researcher, dataset) = (?, ?) ORDER BY rowid"
        return tuple((selection, how) for selection, how in self._database.execute(query, researcher, dataset))

    def add(self, researcher: str, dataset: str, selection: Selection, how: str) -> None:
        query = "INSERT OR IGNORE INTO selections VALUES (?, ?, ?, ?)"
        self._database.execute(query, researcher, dataset, codec.encode(selection), how)

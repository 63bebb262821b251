"""The selections of rows that each researcher has had an answer about.

They are stored as criteria and not as rows, so they hold no data, and still apply after a dataset's update.
"""

from fedmq.node.state.database import Database
from fedmq.shared.serde import codec
from fedmq.shared.serde.messages import Selection

# Each encoded selection, with the nodes of the secure sum that it was answered in, or with CLEAR. One from
# a study is near others like any, but has not passed the comparison with them.
History = tuple[tuple[bytes, str], ...]
CLEAR, IN_A_STUDY = "", "(a study)"


class Answered:
    def __init__(self, database: Database) -> None:
        self._database = database

    def history(self, researcher: str, dataset: str) -> History:
        query = "SELECT selection, pooled_over FROM selections WHERE (researcher, dataset) = (?, ?) ORDER BY rowid"
        return tuple((selection, nodes) for selection, nodes in self._database.execute(query, researcher, dataset))

    def add(self, researcher: str, dataset: str, selection: Selection, pooled_over: str) -> None:
        query = "INSERT OR IGNORE INTO selections VALUES (?, ?, ?, ?)"
        self._database.execute(query, researcher, dataset, codec.encode(selection), pooled_over)

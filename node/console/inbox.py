"""All that waits for a steward."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import flask

from fedmq.node.console.context import site
from fedmq.node.console.guard import for_viewers
from fedmq.node.governance.waiting import PLAN, STUDY, Waiting, waiting
from fedmq.node.plans.dossier import name_of
from fedmq.node.state.catalog import Dataset

pages = flask.Blueprint("inbox", __name__)
_FILE_SECONDS = 0.5  # A file that is slower to answer is not known to have changed.


@dataclass(frozen=True)
class Item:
    """`subject` is in the researcher's words."""

    waiting: Waiting
    subject: str
    url: str


@dataclass(frozen=True)
class Contents:
    """`datasets` has what each of those that wait is waiting for."""

    decisions: list[Item]
    datasets: dict[str, str]

    def __len__(self) -> int:
        return len(self.decisions) + len(self.datasets)


@pages.get("/inbox")
@for_viewers
def show() -> str:
    return flask.render_template("inbox.html", inbox=contents())


def contents() -> Contents:
    datasets = site().catalog.all()
    with ThreadPoolExecutor(16) as pool:
        changes = pool.map(lambda dataset: dataset.change_within(_FILE_SECONDS), datasets)
    needs = {one.name: need for one, change in zip(datasets, changes, strict=True) if (need := _need(one, change))}
    return Contents(list(map(_item, waiting(site()))), needs)


def _item(one: Waiting) -> Item:
    if one.kind == STUDY:
        return Item(one, site().studies.get(one.id).terms.title, flask.url_for("studies.show", id=one.id))
    if one.kind == PLAN:
        name = name_of(site(), site().approvals.of(one.id)[0].hash)
        return Item(one, name, flask.url_for("plans.show", prefix=one.id))
    return Item(one, site().releases.get(int(one.id)).reason, flask.url_for("releases.show", number=one.id))


def _need(dataset: Dataset, change: str | None) -> str | None:
    if change in ("changed", "been removed"):
        return f"Its file has {change}. Nobody can use it until it is read again."
    if dataset.changes:
        return "This fedmq reads it differently. Nobody can use it until you accept that."
    if dataset.unsettled:
        return "Some columns may identify patients. Nobody can use it until you settle them."
    if (balance := site().ledger.balance(dataset)) and balance.held:
        return "Its privacy budget is held, since the node was restored or copied. Say what was spent."
    return None

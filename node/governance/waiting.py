"""All that waits for an owner's decision, in one list."""

from dataclasses import dataclass

from fedmq.node.site import Site
from fedmq.node.state.approvals import PENDING, SHORT

STUDY, PLAN, RELEASE = KINDS = ("study", "plan", "release")


@dataclass(frozen=True)
class Waiting:
    """`id` is what the commands of its `kind` take. Nothing here is a researcher's free text."""

    kind: str
    id: str
    researcher: str
    dataset: str
    asked: float


def waiting(site: Site) -> list[Waiting]:
    """The oldest first."""
    found = [Waiting(STUDY, one.id[:SHORT], one.name, one.dataset, one.asked) for one in site.studies.all(PENDING)]
    found += [Waiting(PLAN, one.hash[:SHORT], one.name, one.dataset, one.asked) for one in site.approvals.pending()]
    found += [
        Waiting(RELEASE, str(one.id), one.name, ", ".join(one.datasets), one.asked)
        for one in site.releases.all(PENDING)
    ]
    return sorted(found, key=lambda one: one.asked)

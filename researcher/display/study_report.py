"""A study as one HTML page that needs nothing else."""

import base64

from fedmq.researcher.client.record import Noted, Record
from fedmq.researcher.display.pages import page


def render(record: Record) -> str:
    outset, calls = record.outset(), record.calls()
    current = {dataset.node: dataset.revision for dataset in outset.datasets}

    def outdated(noted: Noted) -> list[str]:
        return [node for node, revision in noted.revisions.items() if current.get(node) != revision]

    def of(name: str) -> list[Noted]:
        return [noted for noted in calls if noted.call.startswith(f"{name}(")]

    flows, comparisons = of("flow"), of("compare_sites")
    return page(
        "study_report.html",
        outset=outset,
        flows=flows,
        comparisons=comparisons,
        results=[noted for noted in calls if noted not in (*flows, *comparisons)],
        outdated=outdated,
        encoded=lambda svg: base64.b64encode(svg.encode()).decode(),
    )

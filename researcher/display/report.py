"""A run as one HTML page that needs nothing else, and that can be made while the run goes on."""

import base64
import io
from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedmq.researcher.display import plots
from fedmq.researcher.display.pages import page
from fedmq.researcher.training import spending
from fedmq.researcher.training.reports import Report
from fedmq.researcher.training.run_directory import RunDirectory
from fedmq.researcher.training.settings import spelled
from fedmq.shared.data.schema import NodeDataset
from fedmq.shared.plans.loading import summary


def render(directory: RunDirectory) -> str:
    manifest = directory.manifest()
    directory.refresh()
    reports, settings = [record.report for record in directory.records], manifest.experiment.settings
    charts = [plots.loss, plots.validation] if reports and reports[-1].metrics else [plots.loss]
    charts += [plots.participation, plots.seconds, plots.traffic]
    source, entries = (directory.path / "plan.py").read_text(), list(manifest.cohort)
    rows = {node: count for record in directory.records for node, count in record.rows.items()}
    gone = [
        NodeDataset(node, "(has left)", rows[node], {}) for node in sorted(rows.keys() - {one.node for one in entries})
    ]
    return page(
        "report.html",
        name=summary(source).get("PLAN", "Run"),
        manifest=manifest,
        source=source,
        entries=entries + gone,
        reports=reports,
        pictures={chart.__name__: _picture(chart, reports) for chart in charts if reports},
        evaluations=directory.evaluations(),
        privacy=spending.epsilons(manifest, directory.records) if settings["dp"] else {},
        settings=dict(manifest.experiment.fields) | {key: spelled(value) for key, value in settings.items() if value},
    )


def _picture(chart: Callable[[Sequence[Report], Axes], None], reports: Sequence[Report]) -> str:
    figure, svg = Figure((5.2, 3.1), layout="constrained"), io.BytesIO()
    chart(reports, figure.subplots())
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()

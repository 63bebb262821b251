"""A run's history as pictures."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fedmq.researcher.training.reports import Report
from fedmq.shared.algorithms.plots import axes, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NAMED = 10  # nodes in a legend


def loss(reports: Sequence[Report], ax: "Axes") -> None:
    nodes = sorted({node for report in reports for node in report.node_losses})
    for node in nodes:
        own = {report.round: report.node_losses[node] for report in reports if node in report.node_losses}
        _line(ax, own, linewidth=1, alpha=0.8, label=node if len(nodes) <= _NAMED else None)
    _line(ax, {report.round: report.loss for report in reports}, color="black", linewidth=2, label="all")
    _finish(ax, "Training loss")


def validation(reports: Sequence[Report], ax: "Axes") -> None:
    for name in reports[-1].metrics:
        own = {report.round: report.metrics[name] for report in reports if name in report.metrics}
        _line(ax, own, label=literal(name))
    _finish(ax, "On the held-out rows")


def seconds(reports: Sequence[Report], ax: "Axes") -> None:
    _line(ax, {report.round: report.seconds for report in reports})
    _finish(ax, "Seconds a round", from_zero=True)


def traffic(reports: Sequence[Report], ax: "Axes") -> None:
    unit, size = ("MB", 1e6) if max(max(r.bytes_up, r.bytes_down) for r in reports) > 1e6 else ("kB", 1e3)
    _line(ax, {report.round: report.bytes_up / size for report in reports}, label="sent")
    _line(ax, {report.round: report.bytes_down / size for report in reports}, label="received")
    _finish(ax, f"The researcher's traffic, {unit} a round", from_zero=True)


def participation(reports: Sequence[Report], ax: "Axes") -> None:
    nodes = sorted({node for report in reports for node in (*report.nodes, *report.missing)})
    for field, label, marker, color in (("nodes", "counted", "s", None), ("missing", "missing", "x", "C3")):
        if points := [(report.round, nodes.index(node)) for report in reports for node in vars(report)[field]]:
            rounds, places = zip(*points, strict=True)
            ax.scatter(rounds, places, s=18, c=color, marker=marker, label=label)
    ax.set_yticks(range(len(nodes)), nodes if len(nodes) <= 3 * _NAMED else [])
    ax.set_ylim(len(nodes) - 0.5, -1.2)
    _finish(ax, "Participation")
    ax.legend(frameon=False, fontsize="small", ncols=2, loc="upper right")


def progress(reports: Sequence[Report]) -> "Figure":
    from matplotlib import pyplot

    charts = [loss, *[validation] * bool(reports and reports[-1].metrics)]
    figure, panels = pyplot.subplots(
        1, len(charts), figsize=(5 * len(charts), 3.4), layout="constrained", squeeze=False
    )
    for chart, ax in zip(charts, panels[0], strict=True):
        chart(reports, ax)
    return figure


def rivals(curves: Mapping[str, Mapping[int, float]], metric: str, ax: "Axes | None") -> "Axes":
    """One curve of each of several runs."""
    ax = axes(ax)
    for run, points in curves.items():
        _line(ax, points, label=literal(run))
    _finish(ax, "Training loss" if metric == "loss" else f"{literal(metric)} on the held-out rows")
    return ax


def _line(ax: "Axes", points: Mapping[int, float], **style: Any) -> None:
    ax.plot(list(points), list(points.values()), marker="." if len(points) < 30 else None, **style)


def _finish(ax: "Axes", title: str, from_zero: bool = False) -> None:
    axes(ax).set_title(title, loc="left", fontsize="medium")
    ax.set_xlabel("round")
    ax.locator_params("x", integer=True)
    if from_zero:
        ax.set_ylim(bottom=0)
    if ax.get_legend_handles_labels()[1]:
        ax.legend(frameon=False, fontsize="small")

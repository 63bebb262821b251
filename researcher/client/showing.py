"""Any result as the text and the figure that a study's record keeps."""

import io
from numbers import Integral

import pandas as pd
from matplotlib.figure import Figure

from fedmq.researcher.client.record import Shown
from fedmq.shared.algorithms.evaluation import Evaluation
from fedmq.shared.text import Tabular, listed

_ATTRS = {"withheld": "Withheld by the nodes' thresholds", "not compared": "These nodes give no figures of their own"}


def shown(result: object) -> Shown:
    if isinstance(result, Tabular):
        return Shown(*result.as_text())
    if not isinstance(result, pd.DataFrame | pd.Series):
        return Shown([], [_cell(result)])
    frame = result.to_frame() if isinstance(result, pd.Series) else result
    remarks = [f"{words}: {listed(frame.attrs[key], 100)}." for key, words in _ATTRS.items() if frame.attrs.get(key)]
    if errors := frame.attrs.get("errors"):
        remarks.append(f"Quantiles are from bins: {listed((f'{name} ± {e:.2g}' for name, e in errors.items()), 100)}.")
    has_labels = not isinstance(frame.index, pd.RangeIndex)
    header = [
        ", ".join(str(name) for name in (*frame.index.names, frame.columns.name) if name),
        *map(str, frame.columns),
    ]
    table = [header, *([_cell(value) for value in row] for row in frame.itertuples(name=None))]
    return Shown([row if has_labels else row[1:] for row in table], remarks)


def figure(result: object) -> str | None:
    """As SVG, if it has a plot of fedmq's own."""
    if not isinstance(result, Tabular) or not hasattr(result, "plot"):
        return None
    if isinstance(result, Evaluation) and not result.calibration:
        return None
    drawing, svg = Figure((6.5, 4.2), layout="constrained"), io.StringIO()
    ax = result.plot(drawing.subplots())
    has_numbers_at_risk = bool(ax.texts)
    drawing.set_figheight(
        4.6 + 0.2 * len(ax.lines) if has_numbers_at_risk else max(3.2, 1 + 0.35 * len(ax.get_yticks()))
    )
    drawing.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _cell(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_cell, value))
    if isinstance(value, float):
        return "" if value != value else f"{value:,.0f}" if value.is_integer() else f"{value:.5g}"
    return f"{value:,}" if isinstance(value, Integral) and not isinstance(value, bool) else str(value)

"""Pictures of results. Each takes matplotlib axes or makes its own, and returns them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import visible

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes(ax: "Axes | None", height: float = 4.0) -> "Axes":
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(6.5, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def literal(text: object) -> str:
    """A node's label must not be typeset as mathematics, nor be hidden from a legend by a leading underscore."""
    shown = visible(str(text)).replace("$", r"\$")
    return f" {shown}" if shown.startswith("_") else shown


@dataclass(frozen=True)
class Line:
    """The corners of a curve, with its band."""

    times: Array
    values: Array
    lower: Array
    upper: Array


def curves(lines: Mapping[str, Line], ax: "Axes | None", *, time: str, what: str, title: str = "") -> "Axes":
    ax = axes(ax, 4.0 + 0.2 * len(lines))
    for label, line in lines.items():
        [drawn] = ax.plot(line.times, line.values, label=literal(label))
        ax.fill_between(line.times, line.lower, line.upper, color=drawn.get_color(), alpha=0.18, linewidth=0)
    ax.set(xlabel=literal(time), ylabel=what, xlim=(0, None), ylim=(0, 1.02 if what == "survival" else None))
    ax.set_title(title, loc="left", fontsize="medium")
    if len(lines) > 1:
        ax.legend(frameon=False)
    return ax


def numbers_at_risk(ax: "Axes", at_risk: Mapping[str, Callable[[Array], Any]], heading: str) -> None:
    """A row of numbers for each group, below the ticks of the times."""
    ticks = np.array([tick for tick in ax.get_xticks() if 0 <= tick <= ax.get_xlim()[1]])

    def write(text: str, x: float, row: int, along: str, **style: Any) -> None:
        place: dict[str, Any] = {"xycoords": (along, "axes fraction"), "textcoords": "offset points"}
        ax.annotate(text, (x, 0), (style.pop("shift", 0), -48 - 13 * row), **place, fontsize="small", **style)

    write(heading, 0, 0, "axes fraction", color="dimgrey")
    for row, (label, counts) in enumerate(at_risk.items(), 1):
        write(literal(label), 0, row, "axes fraction", shift=-22, ha="right")
        for tick, count in zip(ticks, counts(ticks), strict=True):
            write("" if np.isnan(count) else f"{count:,.0f}", tick, row, "data", ha="center", annotation_clip=False)


def calibration(bins: pd.DataFrame, ax: "Axes | None") -> "Axes":
    ax, top = axes(ax, 5.0), min(1.0, 1.05 * bins[["predicted", "upper"]].to_numpy().max())
    ax.plot([0, top], [0, top], color="grey", linewidth=0.8)
    margins = [bins["observed"] - bins["lower"], bins["upper"] - bins["observed"]]
    ax.errorbar(bins["predicted"], bins["observed"], yerr=np.maximum(margins, 0), fmt="o-", capsize=3)
    ax.set(xlabel="predicted risk", ylabel="observed share, with 95% interval", xlim=(0, top), ylim=(0, top))
    ax.set_aspect("equal")
    return ax


def bars(values: pd.Series, what: str, ax: "Axes | None") -> "Axes":
    ax = axes(ax, 1.2 + 0.3 * len(values))
    ax.barh(np.arange(len(values)), values)
    ax.set_yticks(np.arange(len(values)), list(map(literal, values.index)))
    ax.set(xlabel=what, ylim=(len(values) - 0.5, -0.5))
    return ax


def forest(summary: pd.DataFrame, ratio: str | None, ax: "Axes | None", last_is_pooled: bool = False) -> "Axes":
    from matplotlib import ticker

    ax = axes(ax, 1.2 + 0.4 * len(summary))
    middle, lower, upper = (np.exp(summary[name]) if ratio else summary[name] for name in ("coef", "lower", "upper"))
    single = len(summary) - last_is_pooled
    margins = np.array([middle - lower, upper - middle])[:, :single]
    ax.errorbar(middle.iloc[:single], np.arange(single), xerr=margins, fmt="s", capsize=3)
    if last_is_pooled:
        corners = [side.iloc[-1] for side in (lower, middle, upper, middle)]
        ax.fill(corners, single + np.array([0, 0.25, 0, -0.25]), color="black")
    ax.axvline(1 if ratio else 0, color="grey", linewidth=0.8)
    ax.set_yticks(np.arange(len(summary)), list(map(literal, summary.index)))
    ax.set(xlabel=f"{ratio or 'coefficient'}, with 95% interval", ylim=(len(summary) - 0.5, -0.5))
    if ratio:
        ax.set_xscale("log")
        narrow = upper.max() / lower.min() < 5
        ax.xaxis.set_major_locator(ticker.MaxNLocator(6) if narrow else ticker.LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        ax.xaxis.set_minor_locator(ticker.NullLocator())
    return ax

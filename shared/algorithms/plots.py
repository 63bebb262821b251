"""Pictures of results. Each takes matplotlib axes or makes its own, and returns them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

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
    """A node's label must not be typeset as mathematics."""
    return visible(str(text)).replace("$", r"\$")


def curves(tables: Mapping[str, pd.DataFrame], ax: "Axes | None", title: str = "") -> "Axes":
    ax = axes(ax)
    for label, table in tables.items():
        times = np.append(0, table.index)
        survival, lower, upper = (np.append(1, table[name]) for name in ("survival", "lower", "upper"))
        [line] = ax.step(times, survival, where="post", label=literal(f"{label} (n = {table['at_risk'].iloc[0]:,})"))
        ax.fill_between(times, lower, upper, step="post", color=line.get_color(), alpha=0.18, linewidth=0)
    ax.set(xlabel=literal(table.index.name), ylabel="survival", xlim=(0, None), ylim=(0, 1.02))
    ax.set_title(title, loc="left", fontsize="medium")
    if len(tables) > 1:
        ax.legend(frameon=False)
    return ax


def forest(summary: pd.DataFrame, ratio: str | None, ax: "Axes | None") -> "Axes":
    from matplotlib import ticker

    ax = axes(ax, 1.2 + 0.4 * len(summary))
    middle, lower, upper = (np.exp(summary[name]) if ratio else summary[name] for name in ("coef", "lower", "upper"))
    ax.errorbar(middle, np.arange(len(summary)), xerr=[middle - lower, upper - middle], fmt="s", capsize=3)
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

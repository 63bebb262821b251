"""Showing a run as it goes: a live table in a terminal or a notebook, and plain lines anywhere else."""

import math
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from fedmq.researcher.client.collection import DONE, NEEDS_A_PERSON, Awaited
from fedmq.researcher.client.notices import Notices
from fedmq.researcher.training.reports import Report, validation_metrics
from fedmq.shared.text import html_table, visible

_REDRAW_SECONDS = 0.15
_MOST_ROWS = 20


class Display(Notices):
    """Of a run. This one shows only the notices."""

    def finished(self, report: Report) -> None:
        self._last_word = time.monotonic()

    def close(self) -> None:
        pass


class _Lines(Display):
    def __init__(self, total: int) -> None:
        super().__init__()
        self._total = total
        self._reasons: set[tuple[str, str]] = set()

    def finished(self, report: Report) -> None:
        self._say(f"round {report.round}/{self._total}  {_summary(report)}")
        for node, reason in sorted(report.reasons.items() - self._reasons):
            self._say(f"  {node}: {reason}")
        self._reasons.update(report.reasons.items())


class _Board(Display):
    """A table with a row for each node. Subclasses draw it."""

    def __init__(self, done: int, total: int) -> None:
        super().__init__()
        self._done, self._total, self._headline, self._trouble = done, total, "", ""
        self._states: dict[str, tuple[str, str]] = {}
        self._losses: dict[str, float] = {}
        self._drawn = 0.0

    def watch(self, nodes: Mapping[str, Awaited], trouble: str | None) -> None:
        self._states |= {node: (awaited.doing, awaited.detail) for node, awaited in nodes.items()}
        self._trouble = trouble or ""
        self._redraw()

    def finished(self, report: Report) -> None:
        self._done, self._headline = report.round, _summary(report)
        self._losses |= report.node_losses
        self._states |= {node: ("missed the round", report.reasons.get(node, "")) for node in report.missing}
        self._redraw()

    def close(self) -> None:
        self._draw()

    def _rows(self) -> list[list[str]]:
        shown = sorted(self._states, key=lambda node: (self._states[node][0] == DONE, node))[:_MOST_ROWS]
        rows = [
            [n, self._states[n][0], f"{self._losses[n]:.4f}" if n in self._losses else "", self._states[n][1]]
            for n in sorted(shown)
        ]
        if more := len(self._states) - len(shown):
            rows.append([f"and {more} more", "", "", ""])
        return [["node", "state", "loss", ""], *rows]

    def _redraw(self) -> None:
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._draw()
            self._drawn = time.monotonic()

    def _draw(self) -> None:
        raise NotImplementedError


class _Terminal(_Board):
    def __init__(self, done: int, total: int, console: Console) -> None:
        super().__init__(done, total)
        self._live = Live(console=console, auto_refresh=False)
        self._live.start()

    def close(self) -> None:
        super().close()
        self._live.stop()

    def _draw(self) -> None:
        title = Table.grid(padding=(0, 2))
        bar = ProgressBar(self._total, self._done, width=20)
        title.add_row(Text(f"round {self._done}/{self._total}", "bold"), bar, Text(self._headline))
        header, *rows = self._rows()
        table = Table(*header, box=None, header_style="dim", pad_edge=False)
        for row in rows:
            table.add_row(*map(Text, row), style="yellow" if row[1] in NEEDS_A_PERSON else None)
        trouble = [Text(self._trouble, "red")] if self._trouble else []
        self._live.update(Group(title, table, *trouble), refresh=True)


class _Notebook(_Board):
    def __init__(self, done: int, total: int, display: Callable[..., Any]) -> None:
        super().__init__(done, total)
        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def _draw(self) -> None:
        title = f"round {self._done}/{self._total}  {self._headline}  {self._trouble}".strip()
        bar = f"<progress value='{self._done}' max='{self._total}'></progress>"
        page = bar + html_table([[title]]) + html_table(self._rows())
        self._handle.update({"text/html": page, "text/plain": title}, raw=True)


def display(done: int, total: int) -> Display:
    """The best display for where we are."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _Notebook(done, total, sys.modules["IPython.display"].display)
    console = Console(stderr=True)
    return _Terminal(done, total, console) if console.is_terminal and not console.is_dumb_terminal else _Lines(total)


def _summary(report: Report) -> str:
    figures = [] if math.isnan(report.loss) else [f"loss {report.loss:.4f}"]  # A run with `dp` has none.
    figures += [f"{visible(name)} {value:.4f}" for name, value in validation_metrics(report).items()]
    missing = [f"without {', '.join(report.missing)}"] if report.missing else []
    return "  ".join([*figures, f"{report.seconds:.2f} s", *missing])

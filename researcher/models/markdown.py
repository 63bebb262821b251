"""Markdown in which a researcher's or an owner's text stays text."""

import math
import re
from collections.abc import Iterable, Sequence

from fedmq.shared.text import visible


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def number(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) and math.isfinite(value) else str(value)


def interval(ends: Sequence[float] | None) -> str:
    return f"{number(ends[0])} to {number(ends[1])}" if ends else ""


def code(value: object) -> str:
    """Whatever it holds stays text."""
    shown = visible(str(value))
    fence = "`" * (1 + max(map(len, re.findall("`+", shown)), default=0))
    return f"{fence} {shown} {fence}" if len(fence) > 1 else f"`{shown or ' '}`"


def escaped(words: str) -> str:
    """A researcher's own paragraphs, which can bring no link, picture or HTML."""
    return re.sub(r"([\\`\[\]<&]|^#)", r"\\\1", visible(words, keep="\n"), flags=re.MULTILINE)

"""The code blocks of the manual. A block of `python` is run, and a block of `text` is what the page's code prints."""

import re
from math import isclose

from support import ROOT

TUTORIAL = ROOT / "docs/tutorial.md"
_NUMBER = re.compile(r"-?\d[\d,]*\.\d+(?:e[-+]\d+)?")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def program(page):
    """A page's Python blocks, after the tutorial's first if the page reads the exports that it makes."""
    own = blocks(page.read_text(), "python")
    reads_exports = page != TUTORIAL and any("exports/" in block for block in own)
    return "\n".join([blocks(TUTORIAL.read_text(), "python")[0], *own] if reads_exports else own)


def plain_pages():
    """Those with a program, but for the ones that have a test of their own."""
    pages = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    return [page for page in pages if program(page) and page.name not in ("README.md", "tutorial.md", "datashield.md")]


def not_printed(text, printed):
    """The lines that `text` shows as output, and that are not among those printed.

    Another processor may round differently, so a decimal number may be off by 1%, or by one in its last place.
    """
    shown = [line for block in blocks(text, "text") for line in block.splitlines()]
    return [line for line in shown if not any(_alike(line, other) for other in ["", *printed.splitlines()])]


def _alike(shown, printed):
    if _NUMBER.sub("#", shown).split() != _NUMBER.sub("#", printed).split():
        return False
    return all(map(_close, _NUMBER.findall(shown.replace(",", "")), _NUMBER.findall(printed.replace(",", ""))))


def _close(shown, printed):
    last_place = 0 if "e" in shown else 10 ** -len(shown.partition(".")[2])
    return isclose(float(shown), float(printed), rel_tol=0.01, abs_tol=1.5 * last_place)

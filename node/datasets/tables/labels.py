"""A column of text. The spellings of one label become one, by the rules that also match labels between sites."""

import json
import unicodedata
from collections import Counter
from collections.abc import Mapping

import numpy as np

from fedmq.node.datasets.tables.cells import Cells
from fedmq.shared.data import spelling
from fedmq.shared.data.table import TEXT, Series
from fedmq.shared.text import counted, listed

_PLAIN_SPACES = str.maketrans("\u00a0\u202f", "  ")


def read(cells: Cells) -> Series:
    return of(cells, _spellings(cells))


def of(cells: Cells, spelled: Mapping[str, str]) -> Series:
    """`spelled` has the label of each cell."""
    labels = sorted(set(spelled.values()))
    places = {label: place for place, label in enumerate(labels)}
    codes = cells.by_row({cell: places[label] for cell, label in spelled.items()}, -1, np.int32)
    return Series(TEXT, codes, json.dumps(labels))


def _spellings(cells: Cells) -> dict[str, str]:
    column = cells.column
    if column.is_hidden or (column.is_verbatim and "upper" not in column.flags):
        return {cell: cell for cell in cells.counts}
    cells.remove(filter(str.isspace, cells.counts))
    tidy = {cell: unicodedata.normalize("NFC", cell).translate(_PLAIN_SPACES).strip() for cell in cells.counts}
    if "upper" in column.flags:
        tidy = {cell: label.upper() for cell, label in tidy.items()}
    weights = Counter[str]()
    for cell, label in tidy.items():
        weights[label] += cells.counts[cell]
    if pair := spelling.in_doubt(weights):
        cells.refuse(
            [cell for cell, label in tidy.items() if " ".join(label.split()) == pair[1]],
            f"and {pair[0]!r} could be one label or two. To keep both, say --text. To make them one, say --upper",
        )
    standing_for = spelling.matched(weights)
    spelled = {cell: standing_for[label] for cell, label in tidy.items()}
    changes = [
        f"{cell[:40]!r} as {label[:40]!r} in {counted(cells.counts[cell], 'cell')}"
        for cell, label in spelled.items()
        if cell != label
    ]
    if changes:
        column.note(f"spellings of one label are read as one, unless --text: {listed(changes, 5)}")
    return spelled

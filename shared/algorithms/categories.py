"""The labels that a cohort has. One is named only if min_cell patients bear it, at one node or at all together.

Nodes add up their counts under keyed hashes of the labels, so each learns which labels pass and none learns the text
of another's. Only then do they sum the bytes of those that pass.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedmq.shared.algorithms.rows import Rows
from fedmq.shared.algorithms.step import Nodes, Sums, TableStep
from fedmq.shared.data import spelling
from fedmq.shared.data.spelling import Label
from fedmq.shared.errors import DataError, ProtocolError, require
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.privacy.secure_sum import lookup_table
from fedmq.shared.serde.tensors import Array

MAX_LABELS = 200_000  # at one node
Levels = Mapping[str, Sequence[Label]]
PatientsByLabel = Mapping[str, Mapping[Label, int]]  # for each column


class TooManyLabels(DataError):
    """A column has more distinct values at some node than were asked for."""


@dataclass(frozen=True)
class Categories(TableStep):
    """The labels of `columns`, in the rows that are `complete`. Those in `known` have been named by another node."""

    name = "categories"
    columns: Sequence[str]
    complete: Sequence[str]
    known: Levels
    most: int

    def sums(self, rows: Rows, gate: Gate) -> Sums:
        found = {}
        for column in self.columns:
            present = rows.complete(gate, *self.complete or [column])
            codes, labels = present.labels(column)
            found[column] = dict(zip(labels, present.patients.by_cell(codes, len(labels)).tolist(), strict=True))
        too_many = any(len(labels) > min(self.most, MAX_LABELS) for labels in found.values())
        shared = name_labels(dict.fromkeys(found, {}) if too_many else found, self.known, gate, self.least(gate))  # noqa: RUF024
        return {**shared, "too many": np.array(too_many)}

    def least(self, gate: Gate) -> int:
        """The patients whom it takes for a label to be named."""
        return gate.thresholds.min_cell


@dataclass(frozen=True)
class FoundLabels:
    """The labels of each column in order, and how many nodes have one that is too rare to be among them.

    The labels in `spread` are known to be at several nodes.
    """

    levels: dict[str, list[Label]]
    keeping_back: int
    spread: dict[str, list[Label]] = field(default_factory=dict)


def categories(
    nodes: Nodes,
    columns: Sequence[str],
    complete: Sequence[str] = (),
    most: int = MAX_LABELS,
    step: type[Categories] = Categories,
) -> FoundLabels:
    for column in columns:
        nodes.schema.require_alike(column)

    def ask(known: Levels) -> Iterable[Sums]:
        parts = nodes.parts(step(list(columns), list(complete), known, most)).values()
        if any(part["too many"] for part in parts):
            raise TooManyLabels(f"A column has more than {most:,} distinct values. Use `bins`, or broader categories.")
        return parts

    found = gather_labels(ask, nodes.pools_counts) if columns else FoundLabels({}, 0)
    return replace(found, levels={column: found.levels.get(column, []) for column in columns})


def few_labels(
    nodes: Nodes, column: str, complete: Sequence[str], most: int, step: type[Categories] = Categories
) -> FoundLabels | None:
    """Those of one column, or None if it has more than `most`."""
    try:
        found = categories(nodes, [column], complete, most, step)
    except TooManyLabels:
        return None
    return found if len(found.levels[column]) <= most else None


def gather_labels(ask: Callable[[Levels], Iterable[Sums]], pooled: bool) -> FoundLabels:
    """The researcher's half of `name_labels`. A label that one node keeps back may have been named by another."""
    found = read_labels(ask({}))
    return read_labels(ask(found.levels)) if found.keeping_back and not pooled else found


def name_labels(found: PatientsByLabel, known: Levels, gate: Gate, least: int) -> Sums:
    """The nodes' half: the labels that `least` patients bear, as arrays that `gather_labels` reads."""
    offered = {
        column: {label: patients for label, patients in labels.items() if gate.pools or patients >= least}
        for column, labels in found.items()
    }
    texts, keys, values = _hashed(offered, gate.secret)
    keys, sites, values = _pooled(keys, values, gate)
    meanings, patients, lengths, apart = values[:, 0] // sites, values[:, 1], values[:, 2] // sites, values[:, 3] > 0
    # Spellings of one label count together, unless some node tells them apart.
    apart = np.isin(meanings, meanings[apart])
    groups = np.unique(np.where(apart, keys, meanings), return_inverse=True)[1]
    named = np.bincount(groups, patients)[groups] >= least
    slots = zip(keys[named].tolist(), lengths[named].tolist(), strict=True)
    text = b"".join(texts.get(key, bytes(length)) for key, length in slots)
    kept_back = not named.all() if gate.pools else _has_unknown(found, offered, known)
    return {
        "text": np.frombuffer(text, np.uint8),
        "slots": gate.once(np.array([lengths, sites, apart])[:, named]),
        "keeping back": gate.once(kept_back) if gate.pools else np.array(kept_back),
    }


def _has_unknown(found: PatientsByLabel, offered: PatientsByLabel, known: Levels) -> bool:
    for column, labels in found.items():
        named_elsewhere = spelling.Places(known.get(column, ()))
        if any(label not in offered[column] and label not in named_elsewhere for label in labels):
            return True
    return False


def _hashed(found: PatientsByLabel, secret: bytes) -> tuple[dict[int, bytes], Array, Array]:
    """Each label's text by its key; the keys; and for each its meaning's key, patients, length, and if it is apart."""

    def key_of(text: bytes) -> int:
        digest = hashlib.blake2b(text, key=secret, digest_size=8).digest()
        return int.from_bytes(digest) >> (64 - lookup_table.KEY_BITS)

    texts, values = {}, []
    for column, labels in found.items():
        meanings = [_meaning(label) for label in labels]
        spellings = Counter(meanings)
        for (label, patients), meaning in zip(labels.items(), meanings, strict=True):
            text = json.dumps([column, label]).encode()
            texts[key_of(text)] = text
            values.append(
                [key_of(json.dumps([column, [meaning]]).encode()), patients, len(text), spellings[meaning] > 1]
            )
    return texts, np.array(list(texts), np.int64), np.array(values, np.int64).reshape(-1, 4)


def _meaning(label: Label) -> object:
    return spelling.label_key(_as_number(label))


def _as_number(label: Label) -> Label:
    """One site's 1 is another's 1.0, and a third's true."""
    return label if isinstance(label, str) or not float(label).is_integer() else int(label)


def _pooled(keys: Array, values: Array, gate: Gate) -> tuple[Array, Array, Array]:
    if not gate.secure:
        return keys, np.ones_like(keys), values
    places = lookup_table.places_for(0)
    for _ in range(4):  # A small table comes first, since it usually is enough.
        total = gate.pool(np.append(lookup_table.packed(keys, values, places), len(keys)))
        if table := lookup_table.unpacked(total[:-1].reshape(-1, 3 + values.shape[1])):
            return table
        places = max(places + 1, lookup_table.places_for(total[-1]))
    raise ProtocolError("The nodes' counts of labels cannot be added up.")


def read_labels(parts: Iterable[Sums]) -> FoundLabels:
    """Each label in the spelling of the most sites."""
    spellings, apart, keeping_back = defaultdict[str, Counter[Label]](Counter), defaultdict[str, set[Hashable]](set), 0
    types = defaultdict[str, set[type]](set)
    for part in parts:
        keeping_back += int(part["keeping back"])
        for (column, label), sites, is_apart in _slots(part):
            spellings[column][label] += sites
            types[column].add(type(label))
            if is_apart:
                apart[column].add(spelling.label_key(label))
    levels, spread = {}, {}
    for column, counts in spellings.items():
        if pair := spelling.in_doubt(label for label in counts if spelling.label_key(label) not in apart[column]):
            raise DataError(
                f"The sites write both {pair[0]!r} and {pair[1]!r} in {column or 'y'!r}, which could be one label or "
                "two. If case means nothing there, each owner says so with `fedmq node dataset update NAME --upper "
                "COLUMN`. Otherwise one of the two needs another name."
            )
        nodes = Counter[Label]()
        for label, chosen in spelling.matched(counts, apart=apart[column]).items():
            nodes[_as_number(chosen) if len(types[column]) > 1 else chosen] += counts[label]
        levels[column] = sorted(nodes, key=lambda label: (isinstance(label, str), label))
        spread[column] = [label for label in levels[column] if nodes[label] > 1]
    return FoundLabels(levels, keeping_back, spread)


def _slots(part: Sums) -> list[tuple[tuple[str, Label], int, bool]]:
    """In an order that follows from the labels, since that of their keys differs from session to session."""
    slots, start = [], 0
    for length, sites, apart in part["slots"].T.tolist():
        try:
            column, label = json.loads((part["text"][start : start + length] // sites).astype(np.uint8).tobytes())
        except (ValueError, TypeError):
            raise ProtocolError("The labels that the nodes sent cannot be read.") from None
        require(isinstance(column, str) and isinstance(label, str | int | float), "A label is malformed.")
        slots.append(((column, label), sites, bool(apart)))
        start += length
    return sorted(slots, key=repr, reverse=True)

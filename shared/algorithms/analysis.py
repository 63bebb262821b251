"""The steps of a researcher's own `Analysis`, on the mechanism of the built-in ones.

A node takes the result of a `@summed` method apart into its leaves, each named by its path. Arrays and numbers go as
floats, so that one node's 0 and another's 0.5 add up. A result with Counters takes three steps: its form, the labels
that enough patients have, and only then its values.
"""

import base64
import itertools
import json
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from numbers import Integral
from typing import Any, Protocol, Self

import numpy as np

from fedmq.shared.algorithms.categories import Levels, name_labels, read_labels
from fedmq.shared.algorithms.rows import Patients
from fedmq.shared.algorithms.step import Nodes, Step, Sums, UnlikeSums
from fedmq.shared.data.spelling import Label, Places
from fedmq.shared.errors import PlanError, ProtocolError
from fedmq.shared.privacy.gate import Gate
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Apply, Column, Preparation, Side
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import listed

MAX_NUMBERS = 1_000_000  # in one result
MAX_LEAVES = 10_000  # arrays, numbers and Counters in one result, and labels in all of its Counters
MAX_DEPTH = 8  # dicts and tuples within each other
_LARGEST_FLOAT = 1e70  # A secure sum holds a thousand of these.
_LARGEST_INTEGER = 2**43  # A thousand of these add up exactly as floats.
_SUM, _COUNTS, _FRACTIONAL = "sum ", "counts ", "fractional"
_SPELLED_OUT = "\0"  # begins the label of a key that is neither text nor a number
_EMPTY_DICT, _EMPTY_TUPLE = -2, -1  # end the path of one that has no leaf

Path = tuple[str | int, ...]  # keys of dicts, and places in tuples


@dataclass(frozen=True)
class Call:
    """All that a step depends on, beside its text and its rows. `columns` are those of the analysed cohort."""

    fields: Mapping[str, object]
    columns: tuple[Column, ...]
    arguments: Mapping[str, Any]

    def encoded(self) -> bytes:
        return bundle.serialize([self.fields, list(map(astuple, self.columns)), self.arguments])

    @classmethod
    def decoded(cls, encoded: bytes) -> Self:
        try:
            fields, columns, arguments = bundle.deserialize(encoded)
            return cls(dict(fields), tuple(Column(*column) for column in columns), dict(arguments))
        except (TypeError, ValueError):
            raise ProtocolError("The call of a step is malformed.") from None


@dataclass(frozen=True, repr=False)
class OwnColumn:
    """What a `@column` step gives: not values, but the way to make them. Give it to `cohort.derive`."""

    source: str
    step: str
    columns: tuple[str, ...]
    call: bytes
    preparation: Preparation  # of the analysed cohort

    def __repr__(self) -> str:
        return f"<the column of the step {self.step}, which stays on the nodes: pass it to cohort.derive>"

    def as_change(self, name: str) -> Apply:
        return Apply(name, self.source, self.step, self.columns, base64.b64encode(self.call).decode())


class AnalysisRows(Protocol):
    """A node's rows, which a criterion may have `filtered`, with the analysis that runs on them.

    The latest result has kept its form on so many `parts_tried` of the rows.
    """

    parts_tried: int

    @property
    def patients(self) -> Patients: ...

    @property
    def filtered(self) -> bool: ...

    def result(self, step: str, call: bytes, some: Array | None = None) -> object:
        """Of all the rows, or of `some`."""

    def may_quote(self, key: str) -> bool:
        """Whether the analysis's text or the names of the columns have it, so that it says nothing of the rows."""


@dataclass(frozen=True)
class OwnStep(Step[AnalysisRows]):
    """The method of this `name`. If it `is_naming`, it gives its Counters' labels, which become its `levels`."""

    name: str  # type: ignore[misc]
    call: bytes
    is_naming: bool = False
    levels: Levels | None = None

    def sums(self, rows: AnalysisRows, gate: Gate) -> Sums:
        gate.require_patients(rows.patients.count(), Side.EVERY)
        if rows.filtered and gate.pools:  # Even an error would tell of a few rows, so the total must pass first.
            gate.pool(np.zeros(1, np.int64))
        leaves = self._checked(rows, gate)
        counters = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Counter)}
        if self.is_naming:
            found = {path: _patients(counter, rows.patients) for path, counter in counters.items()}
            return name_labels(found, {}, gate, gate.thresholds.min_cell)
        arrays = {path: leaf for path, leaf in leaves.items() if not isinstance(leaf, Counter)}
        if counters and self.levels is None:  # No sum leaves before the counts beside it have passed.
            form = {_SUM + path: np.zeros(array.shape, np.int64) for path, array in arrays.items()}
            return form | {_COUNTS + path: np.zeros(0, np.int64) for path in counters}
        sums = {_SUM + path: array.astype(np.float64) for path, array in arrays.items()}
        sums |= {_COUNTS + path: self._counted(path, counter, rows, gate) for path, counter in counters.items()}
        return sums | {_FRACTIONAL: np.array([array.dtype.kind == "f" for array in arrays.values()], bool)}

    def _checked(self, rows: AnalysisRows, gate: Gate) -> dict[str, Array | Counter[Label]]:
        """In the order of their names, which is then the same at every node."""
        found = dict(_leaves(self.name, rows.result(self.name, self.call)))
        self._require_fixed_form(found, rows, parts=max(2, gate.thresholds.min_cell))
        leaves = {path: _summand(_subject(self.name, path), leaf) for path, leaf in found.items()}
        arrays = {path: leaf for path, leaf in leaves.items() if not isinstance(leaf, Counter)}
        labels = sum(len(leaf) for leaf in leaves.values() if isinstance(leaf, Counter))
        if sum(array.size for array in arrays.values()) > MAX_NUMBERS or max(len(leaves), labels) > MAX_LEAVES:
            raise PlanError(
                f"The result of the step {self.name} is too large. It may have {MAX_NUMBERS:,} numbers in "
                f"{MAX_LEAVES:,} arrays, and {MAX_LEAVES:,} labels. Ask for it in parts."
            )
        return dict(sorted((json.dumps(path), leaf) for path, leaf in leaves.items()))

    def _require_fixed_form(self, found: Mapping[Path, object], rows: AnalysisRows, parts: int) -> None:
        """Keys and shapes leave unmasked. What all `parts` of the patients give alike is not that of fewer patients."""
        form = {path: _form(leaf) for path, leaf in found.items()}
        if rows.parts_tried == parts:
            return
        numbers = rows.patients.numbers
        dealt = np.random.default_rng(0).permutation(numbers.max(initial=0) + 1)[numbers] % parts
        for part in range(parts):
            try:
                result = rows.result(self.name, self.call, np.flatnonzero(dealt == part))
            except Exception:  # It may need more rows.
                continue
            other = {path: _form(leaf) for path, leaf in _leaves(self.name, result)}
            if unlike := [path for path in form | other if form.get(path) != other.get(path)]:
                shown = tuple(itertools.takewhile(lambda key: isinstance(key, int) or rows.may_quote(key), unlike[0]))
                raise PlanError(
                    f"{_subject(self.name, shown)} has keys or a shape that depend on the rows, which they would show. "
                    "Add up into the same keys and shapes whatever the rows are, as np.bincount does with `minlength`. "
                    "Count labels in a Counter, and keep a value for each row on the nodes with @fedmq.column."
                )
        rows.parts_tried = parts

    def _counted(self, path: str, counter: Counter[Label], rows: AnalysisRows, gate: Gate) -> Array:
        levels = (self.levels or {}).get(path, ())
        places, counts = Places(levels), np.zeros(len(levels) + 1, np.int64)
        for label, count in counter.items():
            counts[places.get(label, -1)] += count
        patients = rows.patients.behind(counts)
        what = f"A count in the Counter of the step {self.name}{_at(tuple(json.loads(path)))}"
        gate.require_cells(patients[:-1], what, "Count broader groups", unlisted=patients[-1])
        return counts[:-1]


def _leaves(step: str, value: object, path: Path = ()) -> Iterator[tuple[Path, object]]:
    if isinstance(value, Counter) or not isinstance(value, dict | tuple):
        yield path, value
        return
    if len(path) == MAX_DEPTH:
        raise PlanError(f"The result of the step {step} has more than {MAX_DEPTH} dicts or tuples within each other.")
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        raise PlanError(f"The step {step} returns a dict whose keys are not all text. Write str(key), or a Counter.")
    if not value:
        yield (*path, _EMPTY_DICT if isinstance(value, dict) else _EMPTY_TUPLE), 0
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(step, inner, (*path, key))


def _form(leaf: object) -> tuple[int, ...]:
    """What is no array is refused later, or is a Counter."""
    if isinstance(leaf, list):
        return len(leaf), *_form(leaf[0] if leaf else None)
    return leaf.shape if isinstance(leaf, np.ndarray) else ()


def _summand(subject: str, leaf: object) -> Array | Counter[Label]:
    if isinstance(leaf, Counter):
        if not all(isinstance(count, Integral) and 0 <= int(count) < _LARGEST_INTEGER for count in leaf.values()):
            raise PlanError(f"{subject} is a Counter of something other than whole numbers from 0. Return an array.")
        labelled = Counter[Label]()
        for key, count in (+leaf).items():
            labelled[_label(subject, key)] += int(count)
        return labelled
    is_plain = isinstance(leaf, int | float | list | np.generic) or type(leaf) is np.ndarray
    try:
        array = np.asarray(leaf if is_plain else None)
    except ValueError:
        raise PlanError(f"{subject} is a list of unlike arrays. Return them in a tuple or a dict.") from None
    if array.dtype.kind not in "biuf":
        raise PlanError(
            f"{subject} is a {type(leaf).__name__} that cannot be added up. Return NumPy arrays of numbers, as from "
            "`.to_numpy()`, or numbers, or Counters."
        )
    if not np.isfinite(array).all():
        raise PlanError(
            f"{subject} has NaN or an infinite value. Leave out missing values, and return sums, not means."
        )
    largest = _LARGEST_FLOAT if array.dtype.kind == "f" else _LARGEST_INTEGER
    if np.abs(array.astype(np.float64)).max(initial=0) > largest:
        raise PlanError(f"{subject} is too large to add up. Floats may reach {_LARGEST_FLOAT:g}, and integers 2**43.")
    return array


def _label(subject: str, key: object) -> Label:
    """One site's 1 is another's 1.0 and a third's True, and what is missing is None."""

    def plain(value: object) -> object:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, tuple):
            return list(map(plain, value))
        if isinstance(value, int | float):
            return None if value != value else int(value) if float(value).is_integer() else value
        if not isinstance(value, str | None):
            raise PlanError(f"{subject} is a Counter of a {type(value).__name__}. Count text, numbers or tuples.")
        return value

    label = plain(key)
    if isinstance(label, int | float) or (isinstance(label, str) and not label.startswith(_SPELLED_OUT)):
        return label
    return _SPELLED_OUT + json.dumps(label, ensure_ascii=False)


def _key(label: Label) -> Hashable:
    def hashable(value: Any) -> Hashable:
        return tuple(map(hashable, value)) if isinstance(value, list) else value

    return hashable(json.loads(label[1:])) if isinstance(label, str) and label.startswith(_SPELLED_OUT) else label


def _patients(counter: Counter[Label], patients: Patients) -> dict[Label, int]:
    return dict(zip(counter, patients.behind(np.array(list(counter.values()), np.int64)).tolist(), strict=True))


def _subject(step: str, path: Sequence[str | int]) -> str:
    return f"The result of the step {step}{_at(path)}"


def _at(path: Sequence[str | int]) -> str:
    return f", at {''.join(f'[{key!r:.80}]' for key in path)}," if path else ""


def total(nodes: Nodes, step: OwnStep) -> Any:
    """The result of a `@summed` method, added up, in the form that the method gave it."""
    try:
        sums, levels = nodes.sum(step), dict[str, list[Label]]()
        if any(name.startswith(_COUNTS) for name in sums):
            levels = read_labels(nodes.parts(replace(step, is_naming=True)).values()).levels
            sums = nodes.sum(replace(step, levels=levels))
    except UnlikeSums as unlike:
        raise _unlike(step.name, unlike.shapes, names_nodes=not nodes.is_secure) from None
    leaves: dict[str, object] = {}
    arrays = sorted(name.removeprefix(_SUM) for name in sums if name.startswith(_SUM))
    for path, is_fractional in zip(arrays, sums[_FRACTIONAL], strict=True):
        array = np.array(sums[_SUM + path], np.float64 if is_fractional else np.int64)
        leaves[path] = array if array.ndim else array.item()
    for path in (name.removeprefix(_COUNTS) for name in sums if name.startswith(_COUNTS)):
        leaves[path] = Counter(dict(zip(map(_key, levels.get(path, ())), sums[_COUNTS + path].tolist(), strict=True)))
    return _assembled([(json.loads(path), leaf) for path, leaf in leaves.items()])


def _assembled(leaves: Sequence[tuple[Sequence[str | int], object]]) -> object:
    if len(leaves) == 1 and not leaves[0][0]:
        return leaves[0][1]
    branches: dict[str | int, list[tuple[Sequence[str | int], object]]] = {}
    for (key, *rest), leaf in leaves:
        branches.setdefault(key, []).append((rest, leaf))
    if _EMPTY_DICT in branches:
        return {}
    if all(isinstance(key, int) for key in branches):
        return tuple(_assembled(branches[place]) for place in range(int(max(branches)) + 1))
    return {key: _assembled(branch) for key, branch in branches.items()}


def _unlike(step: str, shapes: Mapping[str, Mapping[str, Sequence[int]]], names_nodes: bool) -> PlanError:
    """What each node has at the first path where they differ."""

    def kind(own: Mapping[str, Sequence[int]], path: str) -> str:
        if _SUM + path in own:
            return f"of the shape {tuple(own[_SUM + path])}" if own[_SUM + path] else "a number"
        return "a Counter" if _COUNTS + path in own else "missing"

    names = sorted({name for own in shapes.values() for name in own})
    for path in (name.partition(" ")[2] for name in names if name.startswith((_SUM, _COUNTS))):
        kinds: dict[str, list[str]] = {}
        for node, own in shapes.items():
            kinds.setdefault(kind(own, path), []).append(node)
        if len(kinds) > 1:
            found = (f"{one} at {listed(own) if names_nodes else 'some nodes'}" for one, own in kinds.items())
            return PlanError(
                f"{_subject(step, json.loads(path))} cannot be added up. It is {', and '.join(found)}. Give it the "
                "same keys and shapes at every node, whatever its rows are."
            )
    return PlanError(f"The results of the step {step} do not fit together.")

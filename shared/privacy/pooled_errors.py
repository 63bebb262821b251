"""An error in a secure sum, which all the nodes report alike, so that none is known for its source.

Whether a step fails on a node's rows is an answer about those rows. A researcher who could hear it from a node with a
single patient would read that patient's values, by moving a limit until the error goes away. So:

1. The node goes on as if it had no rows, and sends what every node does. Its counts say that it has failed, and where.
2. On the next trip, every node judges the totals up to the earliest failure, and may refuse them as it would anyway.
   Otherwise the nodes that failed there put their error into words that add up.
3. On the last trip, every node raises it.
"""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fedmq.shared.errors import DataError, FedmqError, named
from fedmq.shared.privacy.gate import Gate, Outcome
from fedmq.shared.serde.tensors import Array

_BYTES_IN_A_WORD = 6  # which leaves room for the sum over a thousand nodes
_TEXT_WORDS = 160
_SOURCE = "At one of the nodes, which a secure sum does not name:"
_UNLIKE = "Several nodes cannot take this step, for different reasons. Check the columns with `describe`."


class _AfterFailure(Exception):
    """The totals from here on lack a node's counts."""


class MarkingGate(Gate):
    """Each declaration begins with the number of nodes that had failed before it."""

    has_failed = False

    def _total(self, counts: Array) -> Array | None:
        if (total := super()._total(np.append(int(self.has_failed), counts))) is None:
            return None
        if total[0]:
            raise _AfterFailure
        return total[1:].reshape(counts.shape)


def run(
    on_own_rows: Callable[[Gate], Outcome],
    on_no_rows: Callable[[Gate], Outcome],
    new_gate: Callable[[Sequence[Array]], MarkingGate],
    trips: Sequence[Array],
    always: bool,
) -> Outcome:
    """`trips` has the totals of each trip so far. Unless `always`, a node that passes alone raises its own error."""
    totals = [trip[:-1] for trip in trips]  # The last word counts the nodes that have failed.
    if len(trips) > 1 and trips[-2][-1]:
        raise error_in(trips[-1])
    if trips and trips[-1][-1]:
        with suppress(_AfterFailure):
            on_no_rows(new_gate(totals))
        return Outcome(None, as_words(_error_of(on_own_rows, new_gate(totals))), in_doubt=True)
    gate, stand_in = new_gate(totals), new_gate(totals)
    try:
        outcome = on_own_rows(gate)
    except Exception:
        if gate.passes_alone and not always:
            raise
        stand_in.has_failed = True
        outcome = on_no_rows(stand_in)  # This raises what does not depend on the rows, such as a refusal of the totals.
        declared = np.append(gate.declared, outcome.declared[gate.declared.size :])
        outcome = Outcome(outcome.sums, declared, in_doubt=True)
    return replace(outcome, declared=np.append(outcome.declared, int(stand_in.has_failed)))


def _error_of(on_own_rows: Callable[[Gate], Outcome], gate: Gate) -> Exception | None:
    """None if another node has failed earlier in the step."""
    try:
        with suppress(_AfterFailure):
            on_own_rows(gate)
    except Exception as error:
        return error
    return None


def as_words(error: Exception | None) -> Array:
    """A count of the nodes that have an error, and a checksum, come first."""
    if error is None:
        return np.zeros(2 + _TEXT_WORDS, np.int64)
    if not isinstance(error, FedmqError):  # Its own words may quote the data.
        error = DataError(f"{type(error).__name__} was raised in the step.")
    text = f"{type(error).__name__} {error}".encode().ljust(size := _TEXT_WORDS * _BYTES_IN_A_WORD)[:size]
    parts = (text[start : start + _BYTES_IN_A_WORD] for start in range(0, size, _BYTES_IN_A_WORD))
    return np.array([1, zlib.crc32(text), *map(int.from_bytes, parts)], np.int64)


def error_in(total: Array) -> FedmqError:
    """From the sum of all the nodes' words."""
    checksum, *words = (total[1:] // max(1, total[0])).tolist()
    text = b"".join(word.to_bytes(_BYTES_IN_A_WORD) for word in words)
    if zlib.crc32(text) != checksum:
        return DataError(_UNLIKE)
    kind, _, message = text.decode(errors="ignore").partition(" ")
    return named(kind)(f"{_SOURCE} {message.rstrip()}")

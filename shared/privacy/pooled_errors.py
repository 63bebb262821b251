"""An error in a secure sum, as words that add up, so that all the nodes report it and none is known for its source.

Whether a step fails on a node's rows is an answer about those rows. A researcher who could hear it from a node with a
single patient would read that patient's values, by moving a limit until the error goes away.
"""

import zlib

import numpy as np

from fedmq.shared.errors import DataError, FedmqError, named
from fedmq.shared.serde.tensors import Array

_BYTES_IN_A_WORD = 6  # which leaves room for the sum over a thousand nodes
_TEXT_WORDS = 80
WORDS = 2 + _TEXT_WORDS  # a count of the nodes that have failed, and a checksum, come first
_SOURCE = "At one of the nodes, which a secure sum does not name:"
_UNLIKE = "Several nodes cannot take this step, for different reasons. Check the columns with `describe`."


def as_words(error: Exception | None) -> Array:
    if error is None:
        return np.zeros(WORDS, np.int64)
    if not isinstance(error, FedmqError):  # Its own words may quote the data.
        error = DataError(f"{type(error).__name__} was raised in the step.")
    text = f"{type(error).__name__} {error}".encode().ljust(size := _TEXT_WORDS * _BYTES_IN_A_WORD)[:size]
    parts = (text[start : start + _BYTES_IN_A_WORD] for start in range(0, size, _BYTES_IN_A_WORD))
    return np.array([1, zlib.crc32(text), *map(int.from_bytes, parts)], np.int64)


def error_in(total: Array) -> FedmqError | None:
    """From the sum of all the nodes' words."""
    if not (nodes := int(total[0])):
        return None
    checksum, *words = (total[1:] // nodes).tolist()
    text = b"".join(word.to_bytes(_BYTES_IN_A_WORD) for word in words)
    if zlib.crc32(text) != checksum:
        return DataError(_UNLIKE)
    kind, _, message = text.decode(errors="replace").partition(" ")
    return named(kind)(f"{_SOURCE} {message.rstrip()}")

"""Streams of AES-CTR: masks that two parties derive alike, and noise that no seed reproduces."""

import os

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedmq.shared.serde.tensors import Array


class Stream:
    """One of the independent streams under `key`. Without a key it has a fresh one from the operating system."""

    def __init__(self, key: bytes | None = None, number: int = 0) -> None:
        counter = modes.CTR(number.to_bytes(8, "big") + bytes(8))
        self._cipher = Cipher(algorithms.AES(key or os.urandom(32)), counter).encryptor()
        self._zeros, self._buffer = b"", bytearray()

    def words(self, count: int, dtype: np.dtype[np.generic] | type) -> Array:
        """A view of a buffer that the next call fills again."""
        size = count * np.dtype(dtype).itemsize
        if size > len(self._zeros):
            self._zeros, self._buffer = bytes(size), bytearray(size + 15)
        self._cipher.update_into(memoryview(self._zeros)[:size], self._buffer)
        return np.frombuffer(self._buffer, dtype, count)

    def uniform(self, count: int) -> Array:
        """In (0, 1]."""
        return ((self.words(count, np.uint64) >> np.uint64(11)) + 1.0) * 2.0**-53

    def normal(self, count: int) -> Array:
        """By the method of Box and Muller, in double precision."""
        half = (count + 1) // 2
        radius, angle = np.sqrt(-2 * np.log(self.uniform(half))), 2 * np.pi * self.uniform(half)
        return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:count]

"""Which rows a plan's own loader has fetched, in this process or in its workers, and which batch they went into."""

import os
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch.utils.data import get_worker_info

from fedmq.shared.serde.tensors import Array

_ALONE = -1  # in the place of a worker's number: a row that was fetched by itself, and not as part of a batch
_HEAD = 3  # numbers before a record's indices: their count, the worker, and the number of workers


class Fetches:
    """A loader may read ahead by any number of batches. Workers are other processes, so they report through a file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._read_up_to, self._closed = 0, False
        self._batches = defaultdict[int, deque[Array]](deque)  # by worker
        self._singles: deque[int] = deque()
        self._workers, self._taken = 1, 0

    def note(self, indices: Sequence[int], as_batch: bool) -> None:
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        record = np.array([len(indices), number if as_batch else _ALONE, workers, *indices], np.int64)
        if not self._closed:  # A thread that reads ahead may outlast the pass.
            self._file.write(record.tobytes())

    def take(self, content: object, batch_size: int) -> tuple[int, Array | None]:
        """The number of rows in the loader's next batch, and their indices if those are known."""
        self._read()
        length, worker = _common_length(content), self._taken % self._workers
        self._taken += 1
        if waiting := self._batches[worker] or max(self._batches.values(), key=len):
            place = next((at for at, indices in enumerate(waiting) if len(indices) == length), 0)
            indices = waiting[place]
            del waiting[place]
            return len(indices), indices
        is_lazy = 0 < len(self._singles) <= batch_size and self._workers == 1 and (length or 0) > len(self._singles)
        rows = len(self._singles) if is_lazy else length or min(len(self._singles), batch_size) or batch_size
        if rows > len(self._singles):
            return rows, None
        return rows, np.array([self._singles.popleft() for _ in range(rows)], np.int64)

    def all(self) -> Array:
        """Every row that was fetched and has not been taken."""
        self._read()
        batches = [indices for waiting in self._batches.values() for indices in waiting]
        return np.concatenate([np.array(self._singles, np.int64), *batches])

    def forget(self) -> None:
        """Begin anew, for another loader."""
        self._read()
        self._batches.clear()
        self._singles.clear()
        self._taken = 0

    def close(self) -> None:
        self._closed = True
        self._file.close()

    def _read(self) -> None:
        unread = os.fstat(self._file.fileno()).st_size - self._read_up_to
        numbers = np.frombuffer(os.pread(self._file.fileno(), unread - unread % 8, self._read_up_to), np.int64)
        while len(numbers) >= _HEAD and len(numbers) >= (end := _HEAD + int(numbers[0])):
            worker, self._workers = numbers[1:_HEAD].tolist()
            if worker == _ALONE:
                self._singles.extend(numbers[_HEAD:end].tolist())
            else:
                self._batches[worker].append(numbers[_HEAD:end])
            numbers, self._read_up_to = numbers[end:], self._read_up_to + 8 * end


def _common_length(content: object) -> int | None:
    """That of the first axis, if all the tensors in a batch have the same."""
    lengths = set(_lengths(content))
    return lengths.pop() if len(lengths) == 1 else None


def _lengths(content: object) -> Iterator[int]:
    if shape := getattr(content, "shape", None):
        yield shape[0]
    elif isinstance(content, Mapping | list | tuple):
        for part in content.values() if isinstance(content, Mapping) else content:
            yield from _lengths(part)

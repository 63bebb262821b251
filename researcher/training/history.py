"""A run's committed rounds, one line each with its checksum. A line without its end was never committed.

Each line is also appended to a spare file, without waiting for the disk. A damaged line is taken from there.
"""

import dataclasses
import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from fedmq.researcher.client import stored
from fedmq.researcher.training.reports import Record, Report
from fedmq.shared import files
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde.checksums import Damaged


class History:
    def __init__(self, path: Path) -> None:
        self._path, self._spare = path, stored.spare(path)
        self.records: list[Record] = []
        self._size = 0  # of the lines of `records`
        self._is_in_order = False  # whether both files are known to begin with those lines
        self._lock = threading.RLock()

    def refresh(self) -> None:
        """Read the rounds that were committed since we last looked."""
        with self._lock:
            if self._is_in_order:
                try:
                    return self._add(_lines(self._path, self._size))
                except Damaged:
                    pass
            own, spare = _lines(self._path), _lines(self._spare)
            whole = self._whole_lines(own, spare)
            self._add(whole[len(self.records) :])
            self._is_in_order = own == spare == whole
            return None

    def commit(self, record: Record) -> None:
        with self._lock:
            if not self._is_in_order:
                self._rewrite(self._whole_lines(_lines(self._path), _lines(self._spare))[: len(self.records)])
            self._append(self._path, line := _line(record), durable=True)
            with suppress(OSError):  # The round is committed, and the spare is mended when the run is next opened.
                self._append(self._spare, line, durable=False)
            if not self.records:
                files.sync_folder(self._path.parent)
            self._add([line])

    def begin_with(self, records: Sequence[Record]) -> None:
        with self._lock:
            self._rewrite(lines := list(map(_line, records)))
            self._add(lines)

    def _rewrite(self, lines: Sequence[bytes]) -> None:
        files.write(self._path, b"".join(lines))
        files.write(self._spare, b"".join(lines))
        self._size, self._is_in_order = sum(map(len, lines[: len(self.records)])), True

    def _append(self, path: Path, line: bytes, durable: bool) -> None:
        with open(path, "ab", opener=_privately) as file:
            file.truncate(self._size)
            file.write(line)
            file.flush()
            if durable:
                os.fsync(file.fileno())

    def _add(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            if (record := parsed(line)).report.round != len(self.records) + 1:
                raise Damaged("A line is out of place.")
            self.records.append(record)
            self._size += len(line)

    def _whole_lines(self, own: Sequence[bytes], spare: Sequence[bytes]) -> list[bytes]:
        by_round: dict[int, bytes] = {}
        for line in own if own == spare else (*spare, *own):
            with suppress(Damaged):
                by_round[stored.decode(line)["round"]] = line
        ends_in_damage = bool(own) and own[-1] not in by_round.values() and len(own) > len(by_round)
        lost = next(number for number in range(1, len(by_round) + 2) if number not in by_round)
        if lost <= len(by_round) or ends_in_damage:
            raise ConfigError(
                f"Line {lost} of {self._path} is damaged, and so is its spare copy. Restore it from a backup."
            )
        return [by_round[number] for number in sorted(by_round)]


def parsed(line: bytes) -> Record:
    fields = stored.decode(line)
    fields |= {key: tuple(fields[key]) for key in ("nodes", "missing")}
    report = Report(**{field.name: fields[field.name] for field in dataclasses.fields(Report)})
    return Record(report, **{field.name: fields[field.name] for field in dataclasses.fields(Record)[1:]})


def _lines(path: Path, start: int = 0) -> list[bytes]:
    try:
        with path.open("rb") as file:
            file.seek(start)
            return [line for line in file if line.endswith(b"\n")]
    except FileNotFoundError:
        return []


def _line(record: Record) -> bytes:
    return stored.encode(vars(record.report) | {key: value for key, value in vars(record).items() if key != "report"})


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)

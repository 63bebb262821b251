"""Damaged files in a run's directory: making them again where that can be done, and otherwise saying what to do."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from fedmq.shared import files
from fedmq.shared.errors import ConfigError, FedmqError
from fedmq.shared.serde import bundle, checksums
from fedmq.shared.serde.messages import Asset

_ENDING = 8  # bytes at the end of a bundle, with its checksum
_BACKUP = "Restore it from a backup"


def restore_plan(path: Path, source: str) -> None:
    if not path.exists() or path.read_bytes() != source.encode():
        files.write(path, source)


def drop_damaged_assets(folder: Path, assets: Sequence[Asset]) -> None:
    """They are then unpacked again."""
    for asset in assets:
        with suppress(FileNotFoundError), (folder / asset.path).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != asset.sha256:
                (folder / asset.path).unlink()


def remake(paths: Sequence[Path], trees: Callable[[], Sequence[object]]) -> None:
    """A damaged bundle is replaced only by one that has the checksum which it once had."""
    damaged = [path for path in paths if path.exists() and not checksums.is_whole(path)]
    with suppress(FedmqError):
        for path, tree in zip(paths, trees(), strict=True) if damaged else ():
            if path in damaged:
                with suppress(checksums.Damaged), files.replacing(path) as new, path.open("rb") as old:
                    bundle.write(new, tree)
                    if _ending(new.fileno()) != _ending(old.fileno()):
                        raise checksums.Damaged("It would be another file.")


@contextmanager
def damage_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except checksums.Damaged as error:
        bundles = [directory / name for name in ("assets", "fixed", "layout")]
        bundles += sorted([*directory.glob("rounds/[0-9]*"), *directory.glob("simulated/*/[0-9]*")])
        if damaged := [path for path in bundles if path.exists() and not checksums.is_whole(path)]:
            raise ConfigError(" ".join(f"{path} is damaged. {_advice(path)}" for path in damaged)) from error
        raise


def _advice(path: Path) -> str:
    if path.name == "assets":
        return f"{_BACKUP}, or run the run's script again, which packs its assets anew."
    if path.name in ("fixed", "layout"):
        return f"{_BACKUP}, or copy it from a new directory in which you have begun the same experiment."
    if path.suffix == ".weights":
        return f"{_BACKUP}, or go on from another round that is kept, with `experiment.fork(directory, round=...)`."
    return f"{_BACKUP}, or go on without that state, with `experiment.fork(directory, afresh=True)`."


def _ending(descriptor: int) -> bytes:
    return os.pread(descriptor, _ENDING, max(0, os.fstat(descriptor).st_size - _ENDING))

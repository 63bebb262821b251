"""Files that are either whole or absent, whenever the process or the power fails."""

import fcntl
import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from fedmq.shared.errors import ConfigError


class Draft:
    """A file under a temporary name, readable by its owner alone, until `commit` gives it its real one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
        descriptor = os.open(self._temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self.file: BinaryIO = os.fdopen(descriptor, "r+b")

    @property
    def size(self) -> int:
        return os.fstat(self.file.fileno()).st_size

    def commit(self, durable: bool = True) -> None:
        with self.file:
            self.file.flush()
            if durable:
                os.fsync(self.file.fileno())
        self._temporary.replace(self.path)
        if durable:
            sync_folder(self.path.parent)

    def discard(self) -> None:
        self._temporary.unlink(missing_ok=True)
        try:
            self.file.close()
        except OSError:  # A full disk refuses the buffered bytes, which nobody wants any more.
            return


def names_in(folder: Path) -> list[str]:
    """A missing folder has none. This takes a small part of the time of `Path.glob`."""
    try:
        return os.listdir(folder)  # noqa: PTH208
    except FileNotFoundError:
        return []


def has_draft(path: Path) -> bool:
    return any(name.startswith(f".{path.name}.") and name.endswith(".part") for name in names_in(path.parent))


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Write `path` anew. If the block raises, the old file stays."""
    draft = Draft(path)
    try:
        yield draft.file
        draft.commit(durable)
    except BaseException:
        draft.discard()
        raise


def write(path: Path, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_drafts(folder: Path) -> None:
    """Delete what a killed process left half-written. Call it only while nothing writes to `folder`."""
    for path in folder.rglob(".*.part"):
        path.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, busy: str | None = None) -> Iterator[None]:
    """Lock a file or a folder against other processes and threads. Wait for it, or with `busy` raise that message."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        for tries_left in reversed(range(10)):  # `is_locked` holds it for an instant.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy else 0))
                break
            except BlockingIOError:
                if not tries_left:
                    raise ConfigError(str(busy)) from None
                time.sleep(0.02)
        yield
    finally:
        os.close(descriptor)


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    write(path, json.dumps({"format": version, **content}, indent=2) + "\n")


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """The JSON file that says which format a folder has. A format newer than `version` is refused."""
    return read_with_format(path, version)[1]


def read_with_format(path: Path, version: int) -> tuple[int, dict[str, Any]]:
    try:
        content = json.loads(path.read_bytes())
        found = int(content.pop("format"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} is damaged ({error}). Restore it from a backup.") from None
    check_version(found, version, str(path))
    return found, content


def check_version(found: int, known: int, what: str) -> None:
    if found > known:
        raise ConfigError(f"{what} has format {found}, and this fedmq reads up to {known}. Upgrade fedmq.")


def claim_folder(folder: Path, what: str) -> None:
    """Make `folder` ours alone. It may exist, but only empty."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} already exists and is not empty. Choose another folder for {what}.")
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)


def is_locked(path: Path) -> bool:
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False

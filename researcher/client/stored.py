"""JSON that is stored with a checksum, and small files that are stored twice because nothing could make them again."""

import json
import sys
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from fedmq.shared import files
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde.checksums import Damaged

_Content = TypeVar("_Content")


def encode(content: Mapping[str, Any], indent: int | None = None) -> bytes:
    plain = json.loads(json.dumps(content))
    return json.dumps(plain | {"checksum": _checksum(plain)}, indent=indent).encode() + b"\n"


def decode(text: bytes) -> dict[str, Any]:
    """Raises `Damaged`."""
    try:
        content = json.loads(text)
        if content.pop("checksum") == _checksum(content):
            return content
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise Damaged("Its checksum does not match.")


def spare(path: Path) -> Path:
    return path.with_name(f"{path.name}.spare")


def write_twice(path: Path, content: bytes) -> None:
    files.write(spare(path), content)
    files.write(path, content)


def read_either(path: Path, read: Callable[[Path], _Content]) -> _Content:
    """What `read` makes of the file, or of its spare if that raises `Damaged`."""
    for copy in (path, spare(path)):
        try:
            return read(copy)
        except (Damaged, FileNotFoundError):
            continue
    raise ConfigError(f"{path} is damaged, and so is its spare copy. Restore it from a backup.")


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """One that `write_versioned` wrote. A format newer than `version` is refused."""
    found = 0
    with suppress(ConfigError):  # A later release may make its checksum in another way, so this comes first.
        found = files.read_with_format(path, sys.maxsize)[0]
    files.check_version(found, version, str(path))
    content = read_either(path, lambda copy: decode(copy.read_bytes()))
    del content["format"]
    return content


def write_versioned(path: Path, version: int, content: Mapping[str, Any]) -> None:
    write_twice(path, encode({"format": version, **content}, indent=2))


def _checksum(content: object) -> str:
    return f"{zlib.crc32(json.dumps(content).encode()):08x}"

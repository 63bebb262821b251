"""An experiment's data files, such as a tokenizer: packed once by the researcher, and unpacked where a plan runs."""

import hashlib
import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from fedmq.shared.errors import ConfigError, ProtocolError
from fedmq.shared.serde import bundle
from fedmq.shared.serde.messages import Asset
from fedmq.shared.serde.tensors import Array, Blocks
from fedmq.shared.text import checked_name
from fedmq.shared.weights import OneAtATime

_MAX_FILES = 10_000


def gather(assets: Mapping[str, str | os.PathLike[str]]) -> Mapping[str, Array]:
    """Each file's bytes, under `NAME/file` or `NAME/folder/...`. Hidden files in a folder are left out.

    A file is open only while its bytes are in use.
    """
    if not isinstance(assets, Mapping):
        raise ConfigError('assets must map each name to a path, as in {"tokenizer": "models/tokenizer"}.')
    files: dict[str, Path] = {}
    for name, given in sorted(assets.items()):
        path = Path(given).expanduser().absolute()
        prefix = checked_name(name, "asset")
        found = _files_of(path)
        if not found:
            raise ConfigError(f"The asset {name!r} is {path}, which does not exist or holds no file.")
        files |= {f"{prefix}/{file.relative_to(path.parent).as_posix()}": file for file in found}
    if len(files) > _MAX_FILES:
        raise ConfigError(f"The assets are {len(files):,} files, and the limit is {_MAX_FILES:,}.")
    return OneAtATime(files, lambda name: _mapped(files[name]))


def _files_of(path: Path) -> list[Path]:
    """The file itself, or the files in a folder that are not hidden."""
    if not path.is_dir():
        return [path] if path.is_file() else []

    def is_hidden(file: Path) -> bool:
        return any(part.startswith(".") for part in file.relative_to(path).parts)

    return [file for file in sorted(path.rglob("*")) if not is_hidden(file) and file.is_file()]


def describe(files: Mapping[str, Array]) -> tuple[Asset, ...]:
    """The path, size and hash of each file, which is what a request lists and an owner is shown."""
    return tuple(Asset(path, data.size, hashlib.sha256(data.data).hexdigest()) for path, data in files.items())


def pack(files: Mapping[str, Array], path: Path) -> None:
    """Write them all into one bundle."""
    bundle.save(path, streamed(files))


def streamed(files: Mapping[str, Array]) -> dict[str, Blocks]:
    """For a bundle, which then opens one at a time."""

    def content(name: str) -> Iterator[Array]:
        yield files[name]

    return {name: Blocks(data.dtype, data.shape, content(name)) for name, data in files.items()}


def unpack(files: Mapping[str, Array], listed: Sequence[Asset], folder: Path) -> dict[str, Path]:
    """Write the files into `folder`, read-only, if they are the `listed` ones. Returns the path of each asset."""
    if describe(files) != tuple(listed):
        raise ProtocolError("The assets that were sent are not the ones that the request lists.")
    for name, data in files.items():
        path = folder / name
        if not path.exists() or path.stat().st_size != data.size:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o400), "wb") as file:
                file.write(data.data)
    return {name.split("/")[0]: folder.joinpath(*name.split("/")[:2]) for name in files}


def _mapped(path: Path) -> Array:
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
    return np.frombuffer(content, np.uint8)

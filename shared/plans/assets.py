"""An experiment's data files, such as a tokenizer: packed once by the researcher, and unpacked where a plan runs."""

import hashlib
import mmap
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fedmq.shared.errors import ConfigError, ProtocolError
from fedmq.shared.serde.messages import Asset
from fedmq.shared.serde.tensors import Array
from fedmq.shared.text import checked_name

_MAX_FILES = 10_000


def gather(assets: Mapping[str, str | os.PathLike[str]]) -> dict[str, Array]:
    """Each file's bytes, under `NAME/file` or `NAME/folder/...`. Hidden files in a folder stay behind."""
    if not isinstance(assets, Mapping):
        raise ConfigError('assets must map each name to a path, as in {"tokenizer": "models/tokenizer"}.')
    files: dict[str, Path] = {}
    for name, given in sorted(assets.items()):
        path, prefix = Path(given).expanduser().absolute(), checked_name(name, "asset")
        inside = (file for file in sorted(path.rglob("*")) if "/." not in f"/{file.relative_to(path)}")
        found = [file for file in (inside if path.is_dir() else [path]) if file.is_file()]
        if not found:
            raise ConfigError(f"The asset {name!r} is {path}, which does not exist or holds no file.")
        files |= {f"{prefix}/{file.relative_to(path.parent).as_posix()}": file for file in found}
    if len(files) > _MAX_FILES:
        raise ConfigError(f"The assets are {len(files):,} files, and the limit is {_MAX_FILES:,}.")
    return {name: _mapped(file) for name, file in files.items()}


def describe(files: Mapping[str, Array]) -> tuple[Asset, ...]:
    return tuple(Asset(path, data.size, hashlib.sha256(data.data).hexdigest()) for path, data in files.items())


def unpack(files: Mapping[str, Array], listed: Sequence[Asset], folder: Path) -> dict[str, Path]:
    """Write the files that the owner was shown, read-only. Returns the path of each asset."""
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

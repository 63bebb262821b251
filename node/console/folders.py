"""Choosing files. The console reaches only the folders that it was started with, and never the node's home."""

import os
from dataclasses import dataclass
from pathlib import Path

from fedmq.node.console.context import settings, site
from fedmq.node.state.catalog import visible_files
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import visible

_MOST_LISTED = 500


@dataclass(frozen=True)
class Entry:
    """`size` and `changed` are None for a folder. Paths have their hidden characters spelled out, to go in a link."""

    path: str
    name: str
    size: int | None = None
    changed: float | None = None


@dataclass(frozen=True)
class Listing:
    """Of the folder `at`, or with None of the named folders. `more` were left out, and `above` leads one up."""

    at: str | None
    above: str | None
    entries: list[Entry]
    more: int = 0


def chosen(text: str) -> Path:
    """A file or a folder to be read. No link in it may lead elsewhere."""
    if not text:
        raise ConfigError("Choose a file or a folder.")
    path = _within(Path(text))
    if site().home.path.resolve().is_relative_to(path.resolve()):
        raise ConfigError(f"The console may not read {path}, since the node's own files lie in it.")
    for file in visible_files(path) if path.is_dir() else ():
        if file.is_symlink():
            _within(file)
    return path


def listing(at: str) -> Listing:
    named = settings().folders
    if not at and len(named) != 1:
        return Listing(None, None, [Entry(visible(str(folder)), str(folder)) for folder in named])
    folder = _within(Path(at)).resolve() if at else named[0]
    with os.scandir(folder) as scanned:
        found = sorted(scanned, key=lambda one: (not one.is_dir(), one.name.casefold()))
    found = [one for one in found if not one.name.startswith((".", "~$"))]
    entries = [_entry(one) for one in found[:_MOST_LISTED] if _is_within(Path(one.path)) and Path(one.path).exists()]
    above = visible(str(folder.parent)) if _is_within(folder.parent) else "" if len(named) > 1 else None
    return Listing(visible(str(folder)), above, entries, max(0, len(found) - _MOST_LISTED))


def _entry(found: os.DirEntry[str]) -> Entry:
    if found.is_dir():
        return Entry(visible(found.path), found.name)
    return Entry(visible(found.path), found.name, found.stat().st_size, found.stat().st_mtime)


def _within(path: Path) -> Path:
    """The answer is the same whether or not it exists."""
    if not _is_within(path):
        raise ConfigError(
            f"The console may not read {path}. Choose from the folders that it shows, or ask whoever runs this "
            "machine to name another."
        )
    return path


def _is_within(path: Path) -> bool:
    try:
        real = Path(os.path.realpath(path))
    except ValueError:  # It has a character that no path can have.
        return False
    is_named = path.is_absolute() and any(map(real.is_relative_to, settings().folders))
    return is_named and not real.is_relative_to(site().home.path.resolve())

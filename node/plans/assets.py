"""The files that come with a plan, each once, and how they have changed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedmq.node.plans import likeness
from fedmq.node.site import Site
from fedmq.node.state.approvals import Approval
from fedmq.shared.errors import ConfigError
from fedmq.shared.serde.messages import Asset

NEW, CHANGED, APPROVED_BEFORE = "new", "changed", "approved before"
_READ_BYTES = 256 << 10  # A longer text can only be downloaded.
_MOST_DIFFS = 20


@dataclass(frozen=True)
class Version:
    """`diff` is from the version `before` it: the last that was approved, or else the one that came before."""

    asset: Asset
    state: str
    before: Asset | None
    diff: list[str] | None
    is_here: bool


@dataclass(frozen=True)
class File:
    """An approval covers all of its `versions`. The latest comes first."""

    path: str
    versions: Sequence[Version]

    @property
    def unapproved(self) -> int:
        return sum(version.state != APPROVED_BEFORE for version in self.versions)


def files_of(site: Site, request: Approval, earlier: Approval | None) -> list[File]:
    """What has changed comes first. Of the `earlier` plan's files, only those that were approved are compared with."""
    allowed, versions, compared = set(request.allowed), dict[str, list[Version]](), 0
    inherited = earlier.allowed if earlier and earlier.researcher == request.researcher else ()
    known = {asset.path: asset for asset in (*inherited, *request.allowed)}
    for asset in request.assets:
        so_far = versions.setdefault(asset.path, [])
        candidates = [known.get(asset.path), *(one.asset for one in so_far[:1])]
        before = None if asset in allowed else next((one for one in candidates if one and one != asset), None)
        state = APPROVED_BEFORE if asset in allowed else CHANGED if before else NEW
        compared += bool(before)
        diff = _diff(site, request, before, asset) if before and compared <= _MOST_DIFFS else None
        so_far.insert(0, Version(asset, state, before, diff, site.assets.path(request.researcher, asset).exists()))
    order = (CHANGED, NEW, APPROVED_BEFORE)
    found = [File(path, of_path) for path, of_path in sorted(versions.items())]
    return sorted(found, key=lambda file: min(order.index(version.state) for version in file.versions))


def located(site: Site, requests: Sequence[Approval], sha256: str) -> tuple[Asset, Path]:
    """The asset of these requests whose hash starts so, and its copy."""
    named = [(one, asset) for one in requests for asset in one.assets if sha256 and asset.sha256.startswith(sha256)]
    if len({asset.sha256 for _, asset in named}) != 1:
        raise ConfigError(f"The plan has no single file whose hash starts with {sha256[:64]!r}.")
    for request, asset in named:
        if (path := site.assets.path(request.researcher, asset)).exists():
            return asset, path
    raise ConfigError("That file is not on this node. Its researcher sends it by submitting the plan again.")


def text_of(path: Path) -> str | None:
    """None unless it is a short text in UTF-8. Nothing in it is changed, since a plan gets its very bytes."""
    try:
        text = path.read_bytes().decode() if path.stat().st_size <= _READ_BYTES else None
    except (FileNotFoundError, UnicodeDecodeError):
        return None
    return None if text is None or "\0" in text else text


def _diff(site: Site, request: Approval, before: Asset, now: Asset) -> list[str] | None:
    old, new = (text_of(site.assets.path(request.researcher, asset)) for asset in (before, now))
    return None if old is None or new is None else likeness.diff(old, new)

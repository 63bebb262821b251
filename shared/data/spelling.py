"""Names and labels that differ between sites in nothing but case, spacing and underscores are the same."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

Label = str | int | float
_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")
_GENOTYPE = re.compile(r"(?:([a-z])\1)+")


def plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def key(label: Hashable) -> Hashable:
    """Equal for two spellings of one label. In AA, Aa and aa the case is the meaning."""
    if not isinstance(label, str):
        return label
    folded = plain(unicodedata.normalize("NFKC", label).replace("_", " ")).casefold()
    return plain(label) if _GENOTYPE.fullmatch(folded) else folded


class Spelled(dict[Any, _V]):
    """A dict that also finds a key by another spelling, unless that could be either of two. It is not to be changed."""

    @cached_property
    def _by_key(self) -> dict[Hashable, list[Any]]:
        found: dict[Hashable, list[Any]] = {}
        for known in self:
            found.setdefault(key(known), []).append(known)
        return found

    def own(self, name: _K) -> _K:
        """The key that `name` stands for, or `name` itself if there is none."""
        if super().__contains__(name) or not isinstance(name, str):
            return name
        found = self._by_key.get(key(name), [])
        return found[0] if len(found) == 1 else name

    def __contains__(self, name: object) -> bool:
        return isinstance(name, Hashable) and super().__contains__(self.own(name))

    def __getitem__(self, name: Hashable) -> _V:
        return super().__getitem__(self.own(name))

    def get(self, name: Hashable, default: Any = None) -> Any:
        return super().get(self.own(name), default)


def agreed(sites: Iterable[Iterable[_K]]) -> dict[Hashable, _K]:
    """One spelling for each label: that of the most sites, or else the first. What one site tells apart stays apart."""
    groups = [list(dict.fromkeys(labels)) for labels in sites]
    distinct = {one for labels in groups for one in _repeated(map(key, labels))}
    chosen: dict[Hashable, _K] = {}
    ranked = Counter(label for labels in groups for label in labels).most_common()
    return {x: x if key(x) in distinct else chosen.setdefault(key(x), x) for x, _ in ranked}


def like(labels: Sequence[str], models: Iterable[str]) -> list[str]:
    """Each label in the spelling that `models` have for it, unless either side has two that could be meant."""
    known, keys = list(dict.fromkeys(models)), list(map(key, labels))
    unclear = {*_repeated(map(key, known)), *_repeated(keys)}
    spelled = {key(model): model for model in known if key(model) not in unclear}
    return [spelled.get(one, label) for one, label in zip(keys, labels, strict=True)]


def _repeated(keys: Iterable[Hashable]) -> list[Hashable]:
    seen: set[Hashable] = set()
    return [one for one in keys if one in seen or seen.add(one)]  # type: ignore[func-returns-value]

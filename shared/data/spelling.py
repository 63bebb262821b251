"""Which spellings are one name or one label, within a file and between sites.

Spacing and underscores never matter, and case does not either, except in the few notations where it is the meaning.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

Label = str | int | float
_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")

# Both are matched against a label in lower case.
# Genotypes such as Aa and AaBb, but not stage ii or the karyotype xx; and the Kell antigens K and k.
_CASE_IS_MEANING = re.compile(r"(?!(?:ii|xx)$)(?:([a-z])\1)+|k[+-]?")
# The Rh and MNS antigens, cobalt beside carbon monoxide, units with milli beside mega or giga, and Read codes.
_CASE_MAY_BE_MEANING = re.compile(
    r"(?!(dec|deed|cede|ceded)$)[cde]{1,6}[+-]?|[mn]{0,2}s{1,2}[+-]?|co|m(g|u|iu|pa|bq)(/\w+)?|g/l|(?=.{5}$)\w+\d\w*\.+"
)
_EXPONENT = re.compile(r"(?<=[0-9])(?=[⁰¹²³⁴-⁹⁻])")  # 10⁹ is 10^9, and not 109
_NO_AND_YES = {("no", "yes"), ("n", "y"), ("false", "true"), ("negative", "positive"), ("0", "1")}
_SHORT = 2  # characters of a label whose spellings show how case is used in its column


def plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def name_key(name: Hashable) -> Hashable:
    """Equal for two spellings of one column's name."""
    return _cased(name).casefold() if isinstance(name, str) else name


def label_key(label: Hashable) -> Hashable:
    """Equal for two spellings of one label. It follows from the label alone, whichever site has it."""
    if not isinstance(label, str):
        return label
    cased = _cased(label)
    return cased if _CASE_IS_MEANING.fullmatch(cased.casefold()) else cased.casefold()


def keeps_case(label: str) -> bool:
    """Whether the same letters in another case are another label."""
    return bool(_CASE_IS_MEANING.fullmatch(_cased(label).casefold()))


def affirmative(pair: Sequence[Label]) -> int | None:
    """The place of the label that says yes, if the two say no and yes."""
    meanings = tuple(map(label_key, pair))
    return 1 if meanings in _NO_AND_YES else 0 if meanings[::-1] in _NO_AND_YES else None


def _cased(text: str) -> str:
    text = text if text.isascii() else unicodedata.normalize("NFKC", _EXPONENT.sub("^", text))
    return " ".join(text.replace("_", " ").split())


class Spelled(dict[Any, _V]):
    """A dict that also finds a name by another spelling, unless that could be either of two. Not to be changed."""

    _key: Callable[[Hashable], Hashable] = staticmethod(name_key)

    @cached_property
    def _by_key(self) -> dict[Hashable, list[Any]]:
        found: dict[Hashable, list[Any]] = {}
        for known in self:
            found.setdefault(self._key(known), []).append(known)
        return found

    def own(self, name: _K) -> _K:
        """The key that `name` stands for, or `name` itself if there is none."""
        if super().__contains__(name) or not isinstance(name, str):
            return name
        found = self._by_key.get(self._key(name), [])
        return found[0] if len(found) == 1 else name

    def __contains__(self, name: object) -> bool:
        return isinstance(name, Hashable) and super().__contains__(self.own(name))

    def __getitem__(self, name: Hashable) -> _V:
        return super().__getitem__(self.own(name))

    def get(self, name: Hashable, default: Any = None) -> Any:
        return super().get(self.own(name), default)


class Places(Spelled[int]):
    """The place of each label in a list, found by any spelling of the label."""

    _key = staticmethod(label_key)

    def __init__(self, labels: Iterable[Hashable]) -> None:
        super().__init__((label, place) for place, label in enumerate(labels))


def matched(weights: Mapping[_K, int], apart: Collection[Hashable] = ()) -> dict[_K, _K]:
    """For each spelling, the one that stands for it: the weightiest, or else the first in the alphabet.

    Spellings whose key is in `apart` stand for themselves.
    """
    chosen: dict[Hashable, _K] = {}
    ranked = sorted(weights, key=lambda spelling: (-weights[spelling], str(spelling)))
    return {one: one if (key := label_key(one)) in apart else chosen.setdefault(key, one) for one in ranked}


def in_doubt(labels: Iterable[Hashable]) -> tuple[str, str] | None:
    """Two of a column's labels that differ only in case, and could be one label or two. None if there are none.

    A beside a shows that case is a matter of style in the column. That settles C beside c, and puts K beside k in
    doubt.
    """
    groups = defaultdict[str, set[str]](set)
    for label in labels:
        if isinstance(label, str):
            groups[_cased(label).casefold()].add(_cased(label))
    varied = {folded: sorted(spellings) for folded, spellings in sorted(groups.items()) if len(spellings) > 1}
    sure = [folded for folded in varied if _CASE_IS_MEANING.fullmatch(folded)]
    unsure = [folded for folded in varied if _CASE_MAY_BE_MEANING.fullmatch(folded) and folded not in sure]
    case_is_style = any(len(folded) <= _SHORT for folded in varied.keys() - {*sure, *unsure})
    doubtful = sure if case_is_style else unsure
    return (varied[doubtful[0]][0], varied[doubtful[0]][1]) if doubtful else None


def agreed_names(sites: Iterable[Collection[str]]) -> dict[str | None, str]:
    """One spelling for each column's name: that of the most sites. What one site tells apart stays apart."""
    groups = list(sites)
    apart = {key for names in groups for key, count in Counter(map(name_key, names)).items() if count > 1}
    chosen: dict[Hashable, str] = {}
    ranked = Counter(name for names in groups for name in names).most_common()
    return {name: name if name_key(name) in apart else chosen.setdefault(name_key(name), name) for name, _ in ranked}


def like(labels: Sequence[str], models: Iterable[str]) -> list[str]:
    """Each label in the spelling that `models` have for it, unless either side has two that could be meant."""
    known, times = Places(models), Counter(map(label_key, labels))
    return [known.own(label) if times[label_key(label)] == 1 else label for label in labels]

"""The objects that an experiment was given. It works on copies, so a later change to one would go unheard."""

import copy
from collections.abc import Callable, Mapping
from functools import lru_cache
from weakref import WeakValueDictionary

from fedmq.researcher.training.aggregators import Aggregator
from fedmq.researcher.training.settings import described_optimizer, described_rule, differences
from fedmq.shared.errors import ConfigError
from fedmq.shared.plans import fields
from fedmq.shared.plans.plan import Plan

_taken_last: "WeakValueDictionary[int, Given]" = WeakValueDictionary()  # by the id of each object
# They are looked at before each round.
_fields_of: Callable[[type], Mapping[str, object]] = lru_cache(16)(fields.declared)


class Given:
    """An object that another experiment has taken since is that one's, as when a sweep changes it for each run."""

    def __init__(self, **objects: object) -> None:
        self._objects = {name: one for name, one in objects.items() if one is not None}
        self._first = {name: copy.deepcopy(_described(one)) for name, one in self._objects.items()}
        _taken_last.update(dict.fromkeys(map(id, self._objects.values()), self))

    def require_unchanged(self) -> None:
        for name, one in self._objects.items():
            if _taken_last.get(id(one)) is self and (changes := differences(self._first[name], _described(one))):
                raise assigned(f"Of the {name}, {changes[0]}. Set it back", "lr" if name == "plan" else name)


def assigned(what: str, setting: str) -> ConfigError:
    return ConfigError(
        f"{what}: a run keeps the settings that it began with. To go on with others, fork it, as in "
        f"`experiment.fork(directory, {setting}=...)`."
    )


def _described(given: object) -> Mapping[str, object]:
    if isinstance(given, Plan):
        return {name: getattr(given, name) for name in _fields_of(type(given))}
    return described_rule(given) if isinstance(given, Aggregator) else described_optimizer(given)

"""Checks of the arguments that users give."""

import reprlib
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from fedmq.shared.errors import ConfigError


def number(name: str, value: object, holds: Callable[[Any], bool], wanted: str, optional: bool = False) -> None:
    if not (optional and value is None) and (
        isinstance(value, bool) or not isinstance(value, Real) or not holds(value)
    ):
        raise ConfigError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")


def count(name: str, value: object, least: int = 1, optional: bool = False) -> None:
    wanted = f"a whole number, {least} or more"
    number(name, value, lambda n: isinstance(n, Integral) and least <= int(n) < 2**62, wanted, optional)


def tags(given: object) -> tuple[str, ...]:
    return words(given, 'Tags are text, as in "heart" or ["heart", "2024"]')


def words(given: object, wanted: str) -> tuple[str, ...]:
    """One, several, or lists of them."""
    groups = given if isinstance(given, list | tuple | set) else [given]
    found = [tag for group in groups for tag in (group if isinstance(group, list | tuple | set) else [group])]
    texts = [tag for tag in found if isinstance(tag, str)]
    if len(texts) < len(found):
        raise ConfigError(f"{wanted}, not {given!r}.")
    return tuple(dict.fromkeys(texts))

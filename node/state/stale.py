"""An owner decides on what they saw. If that has changed since, the decision is refused."""

import hashlib

from fedmq.shared.errors import ConfigError


class OutOfDate(ConfigError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} has changed since it was shown to you, so nothing was done. Look at it again.")


def fingerprint(*shown: object) -> str:
    return hashlib.sha256(repr(shown).encode()).hexdigest()[:32]

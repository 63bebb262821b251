"""The console's accounts. A steward decides, and a viewer only reads, and sees no patient's values."""

import time
import unicodedata
from dataclasses import dataclass

from fedmq.node.state.database import Database
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import checked_name, listed

STEWARD, VIEWER = "steward", "viewer"
SHORTEST_PASSWORD, _LONGEST_PASSWORD = 12, 1000
_LEAST_CHARACTERS = 5  # different ones
_METHOD = "scrypt:32768:8:3"  # one of the settings in OWASP's Password Storage Cheat Sheet
_HAS_HAD_ANY = "has had users"  # a setting


@dataclass(frozen=True)
class User:
    name: str
    role: str
    password_hash: str
    added: float


def hashed(password: str, name: str) -> str:
    """Refuses a password that is easily guessed. It takes a moment, so it is done outside of a transaction."""
    from werkzeug.security import generate_password_hash

    if not SHORTEST_PASSWORD <= len(password) <= _LONGEST_PASSWORD:
        raise ConfigError(
            f"A password has {SHORTEST_PASSWORD} to {_LONGEST_PASSWORD:,} characters. A few words do well."
        )
    if len(set(password.casefold().replace(name.casefold(), ""))) < _LEAST_CHARACTERS:
        raise ConfigError("That password is too easily guessed. A few unrelated words do well.")
    return generate_password_hash(_normal(password), _METHOD)


def _normal(password: str) -> str:
    """Keyboards differ in how they write an accented letter."""
    return unicodedata.normalize("NFKC", password)


class Users:
    """Names are the same in any case."""

    def __init__(self, database: Database) -> None:
        self._database = database

    @property
    def has_had_any(self) -> bool:
        return bool(self._database.setting(_HAS_HAD_ANY))

    def all(self) -> list[User]:
        return [User(**row) for row in self._database.execute("SELECT * FROM users ORDER BY name")]

    def find(self, name: str) -> User | None:
        return next((User(**row) for row in self._database.execute("SELECT * FROM users WHERE name = ?", name)), None)

    def get(self, name: str) -> User:
        if user := self.find(name):
            return user
        raise ConfigError(f"There is no account {name!r}. This node has: {listed(one.name for one in self.all())}.")

    def verified(self, name: str, password: str) -> User | None:
        """It takes as long for a name that has no account."""
        from werkzeug.security import check_password_hash

        user = self.find(name)
        fits = check_password_hash(user.password_hash if user else f"{_METHOD}$salt$none", _normal(password))
        return user if fits else None

    def require_free(self, name: str) -> None:
        if self.find(checked_name(name, "user")):
            raise ConfigError(f"There is already an account {name!r}. Choose another name.")

    def add(self, name: str, role: str, password_hash: str) -> None:
        self.require_free(name)
        self._database.execute("INSERT INTO users VALUES (?, ?, ?, ?)", name, role, password_hash, time.time())
        self._database.set(_HAS_HAD_ANY, True)

    def set_password(self, name: str, password_hash: str) -> None:
        self._database.execute("UPDATE users SET password_hash = ? WHERE name = ?", password_hash, name)

    def remove(self, name: str) -> None:
        self._database.execute("DELETE FROM users WHERE name = ?", name)

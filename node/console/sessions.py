"""Who is logged in, and how often a password may be tried. It is all in memory, so a full disk locks nobody out."""

import math
import secrets
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import limits

from fedmq.node.console.settings import Settings
from fedmq.node.state.users import User, Users
from fedmq.shared.errors import ConfigError
from fedmq.shared.text import counted

# One address cannot use up an account's tries, and so cannot lock its owner out.
_FOR_A_NAME_AT_AN_ADDRESS = limits.parse("5 per 15 minutes")
_FOR_AN_ADDRESS = limits.parse("50 per 15 minutes")
_FOR_A_NAME = limits.parse("30 per hour")


class TooManyTries(ConfigError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"Too many passwords were tried. Try again in {counted(math.ceil(seconds / 60), 'minute')}.")


@dataclass
class Session:
    """`csrf` goes with each of its forms. `scores` are the last that it has made, to be downloaded."""

    user: User
    token: str = field(default_factory=secrets.token_urlsafe)
    csrf: str = field(default_factory=secrets.token_urlsafe)
    began: float = field(default_factory=time.time)
    used: float = field(default_factory=time.time)
    scores: Any = None


class Sessions:
    """Thread-safe. `first_token` is that of the link which makes the first account."""

    def __init__(self, users: Users, settings: Settings) -> None:
        self._users, self._settings = users, settings
        self._sessions: dict[str, Session] = {}
        self._tries = limits.strategies.MovingWindowRateLimiter(limits.storage.MemoryStorage())
        self._lock = threading.Lock()
        self.first_token = secrets.token_urlsafe(24)

    def verified(self, name: str, password: str, address: str) -> User | None:
        """Each try is counted before it is checked, so that many at once gain nothing."""
        known = self._users.find(name)
        key = f"{name.lower()[:64]} {known.password_hash if known else ''}"  # A new password has all its tries.
        of_the_name = [(_FOR_A_NAME_AT_AN_ADDRESS, f"{address} {key}"), (_FOR_A_NAME, key)]
        for limit, whose in (of_the_name[0], (_FOR_AN_ADDRESS, address), of_the_name[1]):
            if not self._tries.hit(limit, whose):
                raise TooManyTries(self._tries.get_window_stats(limit, whose).reset_time - time.time())
        if user := self._users.verified(name, password):
            for limit, whose in of_the_name:
                self._tries.clear(limit, whose)
        return user

    def begin(self, user: User) -> Session:
        with self._lock:
            session = Session(user)
            self._sessions[session.token] = session
        return session

    def find(self, token: str) -> Session | None:
        """It has ended if its account is gone, or has another password."""
        with self._lock:
            self._sessions = {token: one for token, one in self._sessions.items() if not self._has_expired(one)}
            session = self._sessions.get(token)
        if not session or self._users.find(session.user.name) != session.user:
            return None
        session.used = time.time()
        return session

    def end(self, session: Session) -> None:
        with self._lock:
            self._sessions.pop(session.token, None)

    def _has_expired(self, session: Session) -> bool:
        now, settings = time.time(), self._settings
        return now - session.used > settings.idle_seconds or now - session.began > settings.session_seconds

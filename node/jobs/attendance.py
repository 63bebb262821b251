"""Whether anybody still waits for a job, with no I/O and no clock of its own.

A researcher who is killed says nothing. So a job that has had to wait starts only once its request has come again, and
one whose sender is asked for that in vain lapses. That loses nothing: the request is its sender's, who may repeat it.
"""

import math
from dataclasses import dataclass

_RECENT = 5.0  # seconds for which a request shows that its sender is there
_SILENCE = 30.0  # after which the sender of a waiting job is asked
_ASK_EVERY, _PATIENCE = 2.0, 10.0
_TURN_KEPT = 1.0  # for a job whose sender has just been asked


@dataclass
class Attendance:
    heard: float = -math.inf
    doubted: float = -math.inf  # What was heard before this shows nothing.
    first_asked: float | None = None
    last_asked: float = -math.inf

    def hear(self, now: float) -> None:
        self.heard, self.first_asked, self.last_asked = now, None, -math.inf

    def is_present(self, now: float) -> bool:
        return self.heard > max(self.doubted, now - _RECENT)

    def is_silent(self, now: float) -> bool:
        return self.first_asked is not None or now - self.heard > _SILENCE

    def ask(self, now: float) -> bool:
        """Returns whether to ask now."""
        self.first_asked = now if self.first_asked is None else self.first_asked
        if is_due := now - self.last_asked >= _ASK_EVERY:
            self.last_asked = now
        return is_due

    def keeps_turn(self, now: float) -> bool:
        return self.first_asked is not None and now - self.first_asked < _TURN_KEPT

    def has_left(self, now: float) -> bool:
        return self.first_asked is not None and now - self.first_asked > _PATIENCE

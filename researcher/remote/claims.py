"""Noticing that the last pointer to an object has been dropped."""

import weakref
from collections import deque
from typing import Any


class Claim:
    """A token shared by all the pointers that keep one object alive.

    When Python collects the claim, the object's id is appended to `dropped`, and the next command to the node frees
    the object. Nothing is sent at once, because a finalizer can run in any thread, in the middle of anything.

    An optimizer reads a parameter's `grad` several times in a step. So the node reports whenever the gradient of a
    tensor that was put there becomes another object, and the tensor's claim keeps the pointer to it.
    """

    def __init__(self, id: int, dropped: deque[int]) -> None:
        self._finalizer = weakref.finalize(self, dropped.append, id)
        self._finalizer.atexit = False
        self.knows_gradient = False
        self.gradient: Any = None

    @property
    def active(self) -> bool:
        """Whether dropping this claim will still free the object."""
        return self._finalizer.alive

    def note_gradient(self, gradient: object) -> None:
        self.knows_gradient, self.gradient = True, gradient

    def forget_gradient(self) -> None:
        self.knows_gradient, self.gradient = False, None

    def waive(self) -> None:
        """Leave the object on its node when this claim is dropped."""
        self._finalizer.detach()

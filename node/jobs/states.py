"""The states of a job that has no reply yet, and all that can move it between them. There is no I/O and no clock."""

import enum


class State(enum.Enum):
    WAITING = "for its turn"
    HELD = "until the owner approves its plan, unpauses the node or mends the policy"
    RUNNING = "on a thread of its own"
    STOPPING = "its thread is being stopped, and it will then wait again"
    BLOCKED = "by a full disk or the like, for a few seconds"
    ABANDONED = "its thread is being stopped, and it will not run again"
    DONE = "it is forgotten"


class Event(enum.Enum):
    CLEAR = "it is authorised"
    HOLD = "it may not go on for now"
    OUTDATE = "its dataset or its thresholds are no longer those that it started with"
    START = "it is given a thread"
    END = "its thread has ended, with a reply or without"
    STUMBLE = "its thread has ended on a fault that may pass"
    RETRY = "it has been blocked for long enough"
    WITHDRAW = "it was answered, refused, cancelled, or overtaken by a later request"


# An event that a state does not list leaves it as it is.
TRANSITIONS: dict[State, dict[Event, State]] = {
    State.WAITING: {Event.START: State.RUNNING, Event.HOLD: State.HELD, Event.WITHDRAW: State.DONE},
    State.HELD: {Event.CLEAR: State.WAITING, Event.WITHDRAW: State.DONE},
    State.RUNNING: {
        Event.END: State.WAITING,
        Event.STUMBLE: State.BLOCKED,
        Event.HOLD: State.STOPPING,
        Event.OUTDATE: State.STOPPING,
        Event.WITHDRAW: State.ABANDONED,
    },
    State.STOPPING: {Event.END: State.WAITING, Event.STUMBLE: State.BLOCKED, Event.WITHDRAW: State.ABANDONED},
    State.BLOCKED: {Event.RETRY: State.WAITING, Event.HOLD: State.HELD, Event.WITHDRAW: State.DONE},
    State.ABANDONED: {Event.END: State.DONE, Event.STUMBLE: State.DONE},
    State.DONE: {},
}
WITH_THREAD = (State.RUNNING, State.STOPPING, State.ABANDONED)


def after(state: State, event: Event) -> State:
    return TRANSITIONS[state].get(event, state)

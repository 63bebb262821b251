"""The messages of `wire.proto`, as frozen dataclasses.

`codec` converts by name: a class is its message, a field is its field, and a union is its oneof. Whatever
`__post_init__` checks is therefore checked once, as the bytes arrive.
"""

# ruff: noqa: F403
from fedmq.shared.serde.messages.commands import *
from fedmq.shared.serde.messages.membership import *
from fedmq.shared.serde.messages.preparation import *
from fedmq.shared.serde.messages.replies import *
from fedmq.shared.serde.messages.statements import *
from fedmq.shared.serde.messages.transport import *
from fedmq.shared.serde.messages.values import *
from fedmq.shared.serde.messages.workers import *

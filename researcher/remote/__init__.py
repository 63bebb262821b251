"""Pointers to objects that stay on a node, and the kinds of tensor that are built on them.

Most classes here are public, and so is each of their methods. What pointers and handles need from a node is therefore
in a class of its own, `commands.NodeCommands`, and how it reaches the node in a `transport.Transport`.
"""

# The kinds are imported so that `deserialize` finds them.
from fedmq.researcher.remote import large_precision, logged, optimizers, own_functions, shares  # noqa: F401

# Without these two, torch would go on in silence where it has been given pointers.
own_functions.intercept()
optimizers.watch_steps()

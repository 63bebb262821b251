"""Pointers to objects that stay on a node, and the kinds of tensor that are built on them.

Most classes here are public, and so is each of their methods. What pointers and handles need from a node is therefore
in a class of its own, `commands.NodeCommands`, and how it reaches the node in a `transport.Transport`.
"""

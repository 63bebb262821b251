"""Pointers to objects that stay on a node, and the kinds of tensor that are built on them."""

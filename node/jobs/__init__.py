"""A request's way through a node, from the inbox to its reply."""

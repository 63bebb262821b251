"""Delivered models: taking them in, and the owner's use of them. Nothing that they compute leaves the node."""

"""Sending requests to nodes, waiting for their replies, and adding up their sums."""

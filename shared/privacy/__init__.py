"""Secure aggregation and differential privacy: the mathematics that nodes and researchers share."""

"""Secure sums: masks, encodings and the statements that nodes sign."""

"""Differential privacy: per-patient gradients, clipping and accounting."""

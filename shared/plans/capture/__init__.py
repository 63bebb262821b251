"""Turning a plan's class, and all that it uses, into one module of text."""

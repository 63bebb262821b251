"""What researchers and nodes have in common."""

VERSION = "0.2.0"

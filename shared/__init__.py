"""What researchers and nodes have in common."""

VERSION = "0.1.0"

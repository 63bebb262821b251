"""A training run: its settings, its directory, and its rounds."""

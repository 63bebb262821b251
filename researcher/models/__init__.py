"""From a run to a model in use: its card, its export, and its delivery to nodes."""

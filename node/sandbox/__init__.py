"""Worker processes: how they are forked, confined, talked to and kept for reuse."""

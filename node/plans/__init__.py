"""What an owner is shown of a plan before deciding on it. Its text is only read, and never run."""

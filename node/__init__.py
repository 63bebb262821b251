"""The data holder's side: a long-running consumer, and the workers that run plans."""

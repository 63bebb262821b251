"""Plans: the code that a researcher writes and a node runs."""

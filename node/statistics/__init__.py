"""The built-in statistics, as the sums that a node makes of its rows. They run in a worker, and need no plan."""

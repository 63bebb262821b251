"""Objects that researchers keep on a node. `desk` and `releases` run in the consumer, and the rest in a worker."""

"""Objects that researchers keep on a node. `service`, `handler`, `peers` and `worker_handle` run in the consumer."""

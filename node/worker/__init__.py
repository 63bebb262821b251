"""The processes that run plans, and the consumer's handles on them."""

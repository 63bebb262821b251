"""Everything between a member and RabbitMQ."""

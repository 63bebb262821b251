"""What an owner allows: registering datasets, reviewing plans, and authorising each request."""

"""Who is a member, and how members keep their messages from everyone else."""

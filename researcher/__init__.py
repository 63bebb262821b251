"""The researcher's side: federations, cohorts and experiments."""

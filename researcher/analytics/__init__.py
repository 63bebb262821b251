"""Statistics of a cohort, put together from the sums that its nodes make."""

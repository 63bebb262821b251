"""A dataset as a table of typed columns, and the ways to select and read its rows."""

"""SQL expressions over one row. DuckDB parses and evaluates them, and what lies between is checked here."""

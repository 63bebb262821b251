"""A file for each kind of data source, and the parsing of cells that they share."""

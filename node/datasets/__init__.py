"""The datasets that a node offers: reading their files, and the catalog of them."""

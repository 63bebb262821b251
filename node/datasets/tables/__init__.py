"""The rules by which cells become columns. docs/datasets.md lists each that can change a value."""

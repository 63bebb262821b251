"""What both ends of a pointer agree on: the operators, their operands, and how trees of objects travel."""

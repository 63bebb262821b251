"""The summed step, and a file for each algorithm that is built on it, with the nodes' half and the researcher's."""

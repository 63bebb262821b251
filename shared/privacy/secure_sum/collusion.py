"""How many nodes of a secure sum can side with the researcher before another node's values are exposed.

To unmask one node, the researcher needs two sets of survivors, one with that node and one without, each signed by a
threshold `t` of the `n` nodes. An honest node signs one set, and a colluder signs both. So 2t - n colluders suffice.
And whatever the threshold, all the other nodes together can subtract their own values from the total.
"""


def least_threshold(nodes: int, colluders: int) -> int:
    """The lowest threshold that withstands so many colluders, or as many as a cohort of this size can."""
    return min(nodes, (nodes + colluders) // 2 + 1)


def least_nodes(colluders: int) -> int:
    """The smallest cohort for an owner who asks this. For one colluder, their min_secure_nodes alone decides."""
    return colluders + 2 if colluders > 1 else 2

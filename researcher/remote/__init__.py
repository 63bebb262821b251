"""Pointers to objects that stay on a node, and the kinds of tensor that are built on them.

Most classes here are public, and a tensor kind shares its attribute names with torch's tensors. So the methods that
nodes, pointers and kinds offer only to each other begin with an underscore. `pointer.Location` lists a node's.
"""

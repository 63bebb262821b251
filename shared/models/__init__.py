"""A trained model apart from its run: the folder that holds it, and how it scores new patients.

An export and a node's `predict` run the same code, which reads rows as training did. An export carries a copy of it.
"""

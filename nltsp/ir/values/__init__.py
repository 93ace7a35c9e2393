"""The expressions that a statement computes.

An expression is a directed acyclic graph, in which equal nodes count as one node. Traversals do
not recurse, and all but `spelt_out` visit each node once.
"""

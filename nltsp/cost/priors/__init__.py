"""The analytic priors: a roofline for each statement, from the tree and the target alone.

A prior only has to rank well enough to start the search. The network learns what it misses.
"""

"""Sketches whose nests are written out, because no steps would make them of their stages.

They carry values from one block of a sum to the next, as attention and products in blocks must.
"""

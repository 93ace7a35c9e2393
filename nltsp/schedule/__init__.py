"""Scheduling steps, the sketches that they make, and the loop trees of a sketch's candidates."""

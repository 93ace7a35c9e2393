"""Run a network's package on an NPU or a GPU, through torch. It has never run on either.

Each package has a copy of these modules and of all that they import, so they keep to numpy, torch
and Python 3.10.
"""

"""Passes that turn a graph into another with the same results."""

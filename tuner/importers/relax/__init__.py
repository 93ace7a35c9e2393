"""Read a Relax module as a graph."""

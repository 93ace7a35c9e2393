"""Print stages as calls of PyTorch's operators, which run on any of its devices."""

"""What a transformer needs of its graph: attention as one layer, and a cache that is not copied."""

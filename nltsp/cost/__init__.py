"""What a loop tree costs: its features, the prior, and the learned models."""

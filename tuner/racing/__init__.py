"""`nltsp bench`: a run's result beside its original, on the user's own inputs."""

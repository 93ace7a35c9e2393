"""Read a user's `PrimFunc` as a workload."""

"""Search a space for its fastest program, and share a budget among tasks."""

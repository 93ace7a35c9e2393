"""Build, verify and time programs on this CPU."""

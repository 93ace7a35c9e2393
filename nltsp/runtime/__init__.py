"""Plans, and the calls that run them. This needs only numpy."""

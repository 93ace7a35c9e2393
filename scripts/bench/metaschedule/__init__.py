"""MetaSchedule as a peer."""

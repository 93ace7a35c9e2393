"""Readers of records: ours, and those of other tuners. Nothing in a log is ever executed."""

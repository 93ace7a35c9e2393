"""Public measurements of Ascend chips, each with a program of ours to set beside it."""

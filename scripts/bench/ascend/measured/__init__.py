"""Public measurements of Ascend chips, each with a program of ours to compare it with."""

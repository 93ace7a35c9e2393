"""One run: from options and a workload to an exported kernel or network."""

"""What is particular to each kind of target: its rules, and its `Backend`."""

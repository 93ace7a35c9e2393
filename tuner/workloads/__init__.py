"""What can be tuned: the named operators, and `PrimFunc`s."""

"""What each kind of accelerator puts into a network's package, and what runs that for a check."""

"""Whether a rewrite is legal, right and faster."""

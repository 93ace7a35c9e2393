"""The weights that a tuned graph keeps packed copies of, and the watch for a change to them."""

"""One export for several chips. Each chip but the best is tuned first, as a run of its own."""

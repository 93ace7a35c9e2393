"""One tuning for a range of sizes: where to measure, and which schedule each size then gets."""

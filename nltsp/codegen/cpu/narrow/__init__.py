"""What types of 8 and 16 bits need: bfloat16 as bits, and dot-product instructions."""

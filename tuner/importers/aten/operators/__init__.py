"""The rules for ATen's operators, by family."""

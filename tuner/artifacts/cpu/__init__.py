"""What only an export for the CPU has: mapped weights, several chips, and the C interface."""

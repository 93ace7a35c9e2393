"""What only an export for the CPU has: whole networks, several chips, and the C interface."""

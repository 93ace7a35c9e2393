"""Record a step: eager's operators on tensors without data, and what it reads from Python."""

"""What the Triton printer spells differently for NVIDIA's GPUs."""

"""What TorchInductor fuses on a GPU, and where each of our operators lies in that."""

"""Fuse a PyTorch training step for Ascend. `loop.py` is where its parts come together."""

"""Fuse a PyTorch training step for Ascend. Start reading at `loop.py`."""

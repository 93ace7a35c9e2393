"""`torch.compile(module, backend="nltsp")`. torch finds `backend` by the package's entry point."""

"""Compile a GPU's source, and launch it through the driver."""

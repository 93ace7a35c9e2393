"""Recurrent layers: one product for all the steps' inputs, and a kernel that takes the steps."""

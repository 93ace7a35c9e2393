"""Nests of whole blocks, which the Triton printer writes for any vendor."""

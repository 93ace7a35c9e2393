"""Arrange a network so that it needs little memory.

search, over passes ─▶ ordering ─▶ chains in bands ─▶ arena ─▶ room for each task's kernel
"""

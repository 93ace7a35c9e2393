"""Tune a network's layers together, and make one library of them.

session ─▶ scheduler, over the tasks ─▶ race ─▶ assembly ─▶ files
"""

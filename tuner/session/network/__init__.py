"""Tune a network's layers together, and make one library of them.

run ─▶ linked: the session's search ─▶ race ─▶ assembly ─▶ folder
    └▶ kernels: where the backend has no linker, a kernel for each task ─▶ `session.package`
"""

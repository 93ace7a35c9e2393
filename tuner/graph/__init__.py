"""A network as one list of stages, and what is done to it before any is tuned.

lowering ─▶ layout ─▶ fusion ─▶ layers. Like the rules, these look at accesses, never at a name.
"""

"""Check a tuned network against its original."""

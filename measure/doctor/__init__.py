"""`python -m measure.doctor`: what this machine has for tuning, and what it lacks."""

"""Sketches that run all the stages of an algorithm in one kernel, with several results."""

"""Attention with an online softmax: what every target needs to know to compute it in one kernel.

A kernel walks through the keys in blocks. For each query it keeps the greatest score so far, the
total of the exponentials below that, and the values mixed by them. When a block raises the greatest
score, the other two fade by the exponential of the difference. So no score outlives its block.
"""

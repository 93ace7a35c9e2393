"""The harness on a Ray cluster.

Each node has an agent, which hosts the same workers as a local run. A slot is a part of a node that
is leased through Ray's resources, for a few seconds at a time. The dispatcher runs in the tuner's
process. It holds queues of work, and a thread for each slot that takes work from them.
"""

"""Read MetaSchedule's usual traces directly, which is several times faster than TVM's replay.

The tree must be the one that a replay gives. So wherever TVM's simplifier could go either way, the
reader raises an error, and the trace is replayed.
"""

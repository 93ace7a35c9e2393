"""The kinds of target that nltsp comes with. A backend from another package may add its own."""

KINDS = ("cpu", "cuda", "rocm", "ascend")
# The memories that a kind's prior looks up by name.
NEEDED_MEMORIES = {"ascend": {"L0", "L1", "L0C", "UB"}}

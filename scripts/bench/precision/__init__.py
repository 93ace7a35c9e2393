"""Networks and operators in int8 and bfloat16, beside the peers at the same precision."""

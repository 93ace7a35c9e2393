"""From operators to primitives, to parts, and to their tuned tilings."""

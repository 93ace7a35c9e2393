"""Plans of kernel calls, and the code that runs them. This package needs only numpy."""

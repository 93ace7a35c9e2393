"""Try configurations on the caller's own tensors, safely, and keep what they showed."""

"""The C interface, which every export for the CPU carries as source, and the file that it reads."""

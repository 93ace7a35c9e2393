"""Link, load and call the shared libraries of CPU kernels."""

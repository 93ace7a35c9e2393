"""The backend for CPUs."""

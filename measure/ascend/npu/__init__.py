"""The code that runs beside a real NPU, under the user's own Python."""

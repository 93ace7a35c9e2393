"""What every exported package has a copy of. It keeps to Python 3.10, and imports only torch."""

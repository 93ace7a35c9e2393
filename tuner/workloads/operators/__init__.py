"""The named operators. To add one, write a file here and list it in `../spec.py`."""

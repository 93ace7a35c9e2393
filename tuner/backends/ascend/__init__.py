"""The backend for Ascend NPUs."""

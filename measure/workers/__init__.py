"""Worker processes: local pools, workers under the user's own Python, and bundles."""

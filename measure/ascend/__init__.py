"""Judge programs for Ascend: on an NPU, or by the vendor's tools and an estimate."""

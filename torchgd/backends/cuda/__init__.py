"""The GPU back end, on Triton."""

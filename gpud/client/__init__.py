"""The Python client and the transformers adapter."""

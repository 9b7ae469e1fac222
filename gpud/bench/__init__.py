"""Datasets, the load generator and its statistics."""

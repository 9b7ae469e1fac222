"""Benchmarks as the controller keeps them."""

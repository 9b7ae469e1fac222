"""Experts in memory, and the way to each of them: store, loader, router and channel."""

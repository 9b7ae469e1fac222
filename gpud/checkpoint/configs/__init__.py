"""Readers of config.json: one for the keys that most families share, and one for each family with keys of its own."""

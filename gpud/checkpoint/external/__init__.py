"""Checkpoints that an outside engine runs."""

"""Models as wanted state, and their checkpoints."""

"""The routes that run a model."""

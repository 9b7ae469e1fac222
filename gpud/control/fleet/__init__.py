"""The controller's side of the workers."""

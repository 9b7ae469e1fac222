"""How weights reach a worker."""

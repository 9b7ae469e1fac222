"""How weights lie in memory: a matrix with its format, and the way from a file's bytes to it."""

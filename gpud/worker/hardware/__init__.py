"""This machine's devices and address."""

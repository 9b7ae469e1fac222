"""Spare GPU memory as a cache of the experts in host memory."""

"""Carries expert calls between workers."""

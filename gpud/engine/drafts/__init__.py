"""Guesses at the next tokens of a sequence, which one step checks all together."""

"""Flask routes: parse, call, render."""

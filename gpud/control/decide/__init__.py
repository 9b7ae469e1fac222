"""Pure functions from what the controller knows to what it should do and show."""

"""Pure functions that choose a device for each instance and each copy of an expert."""

"""The model's arithmetic, written once against the device interface."""

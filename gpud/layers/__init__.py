"""The kinds of layer. Each declares its tensors and its state, and has its forward pass, for every device."""

"""Named tensors become packed tiles, and back."""

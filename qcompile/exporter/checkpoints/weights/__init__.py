"""A checkpoint's weights as PyTorch sees them, whatever file they came from."""

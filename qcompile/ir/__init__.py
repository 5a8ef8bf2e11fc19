"""A small SSA graph of typed tensors with symbolic sizes."""

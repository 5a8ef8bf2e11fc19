"""Matmuls and convolutions on a GPU."""

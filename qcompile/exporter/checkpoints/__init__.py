"""Reads quantized checkpoints into transformers models. It knows nothing of kernels."""

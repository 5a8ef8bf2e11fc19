"""Matrix products and convolutions: micro-kernels, weight packing and their one schedule."""

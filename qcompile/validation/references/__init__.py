"""What a compiled model is compared with: eager, ONNX Runtime, and the captured graph in NumPy."""

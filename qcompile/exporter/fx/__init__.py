"""The PyTorch exporter: captures FX graphs and translates their ATen ops."""

"""Ops and layers that are rewritten as other PyTorch ops, which can be traced and translated."""

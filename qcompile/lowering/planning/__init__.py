"""Decides which kernels there are, in what order they run, and where each tensor lies."""

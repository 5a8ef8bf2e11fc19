"""Runs a model's Python once, to get its FX graph, and leaves the model as it was."""

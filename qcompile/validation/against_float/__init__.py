"""Measures what quantizing has cost: against the float model, layer by layer."""

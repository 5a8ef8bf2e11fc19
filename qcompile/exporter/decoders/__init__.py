"""Captures a causal language model from transformers, as one step over a cache."""

"""Sequences of tokens on a compiled language model, and the choice of new ones."""

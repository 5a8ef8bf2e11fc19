"""Writes TIR: values, statements, expressions, math functions and the host's entry."""

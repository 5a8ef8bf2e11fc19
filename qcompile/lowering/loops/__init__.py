"""Composes a kernel's nodes into one scalar expression, and shapes the loops around it."""

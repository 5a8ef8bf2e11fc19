"""Turns a source model into a graph. Exporters translate; they never optimise."""

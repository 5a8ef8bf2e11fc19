"""Layers that are built from ops with regions: branches, loops and experts."""

"""Checks compiled models against the accuracy contract."""

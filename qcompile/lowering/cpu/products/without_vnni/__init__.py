"""Exact products of bytes, where the byte multiply saturates."""

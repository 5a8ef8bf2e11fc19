"""The entry point by which PyTorch finds the backend."""

from qcompile.dynamo.compiler import backend

__all__ = ["backend"]

"""Calls a CUDA program, on a GPU or in the simulator."""

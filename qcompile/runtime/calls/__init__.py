"""Calls a program: on tensors of NumPy or PyTorch, with sizes, scratch memory and threads."""

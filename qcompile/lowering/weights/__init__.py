"""Stores narrow weights at their true size, in the order in which kernels read them."""

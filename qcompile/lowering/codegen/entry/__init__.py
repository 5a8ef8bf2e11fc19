"""The two functions that a caller sees: one derives and checks sizes, one runs the kernels."""

"""Checks the kernels op by op, through a build that shows the result of every layer."""
